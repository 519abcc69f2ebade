package store

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// redisPatience is how long Redis may be unreachable or silent before a call fails.
const redisPatience = 30 * time.Second

// passwordVariable has the password for a URL that has none.
const passwordVariable = "LCCL_REDIS_PASSWORD"

type redisLocation struct {
	address            string
	username, password string
	database           int
	tls                *tls.Config // nil for plain TCP
	namespace          string
	lifetime           time.Duration // 0 unless the user asks for keys to expire
	patience           time.Duration
}

func (l *redisLocation) name() string { return "Redis store at " + l.address }

// silence is how long a connection may be silent before it is replaced. That leaves time to try others.
func (l *redisLocation) silence() time.Duration { return l.patience / 3 }

func parseRedisURL(u *url.URL, getenv func(string) string) (location, error) {
	// An unescaped / or ? in a password makes the text before it look like a host.
	if strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, errors.New("it has an @ after the host; percent-encode passwords and options")
	}
	address, err := urlAddress(u, "6379")
	if err != nil {
		return nil, err
	}
	database, err := strconv.ParseUint(cmp.Or(strings.Trim(u.Path, "/"), "0"), 10, 31)
	if err != nil {
		return nil, fmt.Errorf("the path must be a database number: %s://host:port/0", u.Scheme)
	}
	l := &redisLocation{address: address, database: int(database), patience: redisPatience}
	password, hasColon := u.User.Password()
	l.username, l.password = u.User.Username(), cmp.Or(password, strings.TrimSpace(getenv(passwordVariable)))
	if !hasColon && l.password == "" {
		l.username, l.password = "", l.username // as redis-cli reads redis://password@host
	}
	if u.Scheme == "rediss" {
		l.tls = &tls.Config{ServerName: u.Hostname(), MinVersion: tls.VersionTLS12}
	}
	options, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, errors.New("its options are malformed; use ?name=value&name=value, and write % as %25")
	}
	for name, values := range options {
		if len(values) > 1 {
			return nil, errors.New("an option is given twice")
		}
		if err := l.setOption(name, values[0]); err != nil {
			return nil, err
		}
	}
	if l.tls != nil && l.tls.RootCAs == nil {
		l.tls.RootCAs, err = trustedCertificates(getenv)
	}
	return l, err
}

func (l *redisLocation) setOption(name, value string) (err error) {
	switch name {
	case "namespace":
		l.namespace = value
	case "expire":
		if l.lifetime, err = time.ParseDuration(value); err != nil || l.lifetime < time.Millisecond {
			return errors.New("expire must be a positive duration, such as 90m or 48h")
		}
	case "cacert":
		if l.tls == nil {
			return errors.New("cacert needs rediss://")
		}
		l.tls.RootCAs = x509.NewCertPool()
		if err := addCertificates(l.tls.RootCAs, value); err != nil {
			return fmt.Errorf("cacert: %w", err)
		}
	default:
		return errors.New("it has an unknown option; Redis takes namespace, expire and cacert")
	}
	return nil
}

// A timedSocket fails a read or a write that makes no progress for its limit. A
// deadline for a whole command would instead cut off a large value on a slow link.
type timedSocket struct {
	*socket
	limit time.Duration
}

func (s timedSocket) Read(data []byte) (int, error) {
	if err := s.SetReadDeadline(time.Now().Add(s.limit)); err != nil {
		return 0, err
	}
	return s.socket.Read(data)
}

func (s timedSocket) Write(data []byte) (written int, err error) {
	for chunk := range slices.Chunk(data, 64<<10) {
		if err := s.SetWriteDeadline(time.Now().Add(s.limit)); err != nil {
			return written, err
		}
		n, err := s.socket.Write(chunk)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

// A redisConn is a go-redis client that is tied to one socket of ours. Left to
// its own pool, go-redis would log failed dials to stderr, and a cancelled
// context would not interrupt a blocked command.
type redisConn struct {
	socket *socket
	client *redis.Client
}

func (l *redisLocation) connect(ctx context.Context) (redisConn, error) {
	s, err := dial(ctx, l.address)
	if err != nil {
		return redisConn{}, err
	}
	stream, err := l.secure(ctx, timedSocket{s, l.silence()})
	if err != nil {
		s.hangUp()
		return redisConn{}, err
	}
	conn := redisConn{s, redis.NewClient(&redis.Options{
		Addr: l.address, Username: l.username, Password: l.password, DB: l.database,
		// go-redis dials again only after closing the stream, and then fails as on any lost connection.
		Dialer:   func(context.Context, string, string) (net.Conn, error) { return stream, nil },
		PoolSize: 1, MaxRetries: -1, ConnMaxIdleTime: -1,
		ReadTimeout: -1, WriteTimeout: -1, // the socket has its own
		Protocol: 2, DisableIdentity: true,
		MaintNotificationsConfig: &maintnotifications.Config{
			Mode: maintnotifications.ModeDisabled, EndpointType: maintnotifications.EndpointTypeNone,
		},
	})}
	if err := conn.run(ctx, func(ctx context.Context) error { return conn.client.Ping(ctx).Err() }); err != nil {
		conn.hangUp()
		return redisConn{}, l.withoutPassword(err)
	}
	return conn, nil
}

func (l *redisLocation) secure(ctx context.Context, s net.Conn) (net.Conn, error) {
	if l.tls == nil {
		return s, nil
	}
	stream := tls.Client(s, l.tls)
	if err := stream.HandshakeContext(ctx); err != nil {
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	return stream, nil
}

func (c redisConn) run(ctx context.Context, commands func(context.Context) error) error {
	return c.socket.during(ctx, func() error { return commands(context.WithoutCancel(ctx)) })
}

func (c redisConn) hangUp() {
	c.socket.hangUp()
	_ = c.client.Close() // can only complain that the socket is closed
}

// withoutPassword cleans a failed login: a server that does not know a command quotes its arguments.
func (l *redisLocation) withoutPassword(err error) error {
	if l.password == "" || isTransient(err) {
		return err
	}
	text, _, _ := strings.Cut(err.Error(), ", with args")
	if text = strings.ReplaceAll(text, l.password, "xxxxx"); text != err.Error() {
		return errors.New(text)
	}
	return err
}

// isTransient reports whether a command that failed with err may succeed on a new connection.
func isTransient(err error) bool {
	if failure, ok := errors.AsType[*net.OpError](err); ok && failure.Op == "remote error" { // a TLS alert
		return false
	}
	// When a connection fails during the login, go-redis takes the OpError off the cause.
	_, bareCause := errors.AsType[net.Error](err)
	return isNetworkError(err) || bareCause || redis.IsLoadingError(err) || redis.IsMaxClientsError(err) ||
		redis.HasErrorPrefix(err, "BUSY ")
}
