package tcp

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/internal/descriptors"
)

// A session is a connection whose other end has proved to be a member.
//
// After the proofs, the caller, which may be trying several addresses at once,
// sends a byte on the one connection that it keeps, and gets a byte back.
type session struct {
	io.ReadWriter // conn, or TLS over it
	conn          auth.Conn
	carrier       *carrier // under TLS; else nil
}

func (s *session) close() { auth.Close(s.conn) }

// Close is hang, for a session that is handed out.
func (s *session) Close() error {
	s.close()
	return nil
}

// throwawayTLS returns a configuration that encrypts but proves nothing. The
// proofs of membership do that, and are bound to the TLS session's keys, so
// whoever sits in the middle cannot pass them on.
func throwawayTLS() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	var blank x509.Certificate
	certificate, err := x509.CreateCertificate(rand.Reader, &blank, &blank, public, private)
	return &tls.Config{
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		MinVersion:                  tls.VersionTLS13,
		InsecureSkipVerify:          true,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}, err
}

// secure starts a session on conn, and returns what its proofs are bound to.
func (n *Node) secure(conn auth.Conn, side func(net.Conn, *tls.Config) *tls.Conn) (*session, []byte, error) {
	if n.tls == nil {
		return &session{ReadWriter: conn, conn: conn}, nil, nil
	}
	under := &carrier{Conn: conn}
	encrypted := side(under, n.tls)
	if err := encrypted.Handshake(); err != nil {
		return nil, nil, err
	}
	state := encrypted.ConnectionState()
	binding, err := state.ExportKeyingMaterial("EXPORTER-lccl", nil, 32)
	return &session{ReadWriter: encrypted, conn: conn, carrier: under}, binding, err
}

// answer is the handshake of a call to this node.
func (n *Node) answer(conn auth.Conn) (keep func()) {
	n.keepAlive(conn.(*net.TCPConn))
	s, binding, err := n.secure(conn, tls.Server)
	if err != nil {
		return nil
	}
	greeting, err := auth.Accept(s, n.Secret, n.Rank, n.Size, binding)
	if err != nil {
		return nil
	}
	select {
	case <-n.started:
	case <-n.ctx.Done():
	}
	var token [1]byte
	peer, purpose := greeting.From, Purpose(greeting.Purpose)
	if _, err := io.ReadFull(s, token[:]); err != nil || n.ctx.Err() != nil && (purpose != shrink || n.shrinking == nil) {
		return nil
	}
	if purpose.number() >= MaxLinks {
		return nil
	}
	if purpose.base() == Collectives || purpose.base() == Messages {
		return n.answerLink(peer, purpose, s)
	}
	if _, err := s.Write(token[:]); err != nil {
		return nil
	}
	switch purpose.base() {
	case control:
		keep = func() { n.addWatcher(peer, s) }
	case drain:
		keep = func() {
			if !n.spawn(func() { n.drainFor(peer, s) }) {
				s.close()
			}
		}
	case inquiry:
		s.tell(status, n.handler.Status())
	case shrink:
		keep = func() { n.shrinking(peer, s) }
	case access:
		keep = func() { n.handler.Serve(peer, s.patient()) }
	case Collectives + knock, Messages + knock:
		n.Link(peer, purpose-knock)
	default:
	}
	return keep
}

// answerLink is the end of answer for a Link. The link exists before the caller hears
// back, so that [Node.Left] cannot overlook one on which the caller has written.
func (n *Node) answerLink(peer int, purpose Purpose, s *session) (keep func()) {
	l, isNew := n.link(peer, purpose)
	if _, err := s.Write([]byte{0}); err == nil {
		return func() { l.open(s) }
	}
	if isNew {
		n.spawn(func() { n.connect(l) })
	}
	return nil
}

const (
	// stagger is the head start that an address has over the next.
	stagger = 100 * time.Millisecond
	// answeredStagger replaces it once someone has picked up, who is most likely the rank, and busy.
	answeredStagger = time.Second
	// connectTime outlasts three lost SYNs.
	connectTime = 10 * time.Second
	// redials bounds the calls to a rank that hangs up promptly, as one that has left does.
	// Hanging up later means that the handshake ran out of time: one of us was paused, or busy.
	redials  = 3
	promptly = 2 * time.Second
)

// An unreachable error lists the addresses that were tried.
type unreachable struct {
	tried []string
	// refused is set if no one was listening at an address: the rank has gone, or a firewall rejects the call.
	refused bool
	// hungUp is set if someone was listening, but did not finish the handshake.
	hungUp bool
	// stranger is set if someone else has the rank's port, or the rank has another secret.
	stranger bool
	// exhausted is set if this process is out of descriptors.
	exhausted bool
}

func (u *unreachable) Error() string { return "tried " + strings.Join(u.tried, ", ") }

// add records an attempt. What happens at a decoy, an address that leads back to this machine
// although the rank is on another, says nothing about the rank.
func (u *unreachable) add(address netip.AddrPort, decoy, connected bool, err error) {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	u.tried = append(u.tried, fmt.Sprintf("%v (%v)", address, err))
	// A listener that closes resets the calls in its queue, and that can come before the dial has returned.
	connected = connected || errors.Is(err, syscall.ECONNRESET)
	u.refused = u.refused || !decoy && errors.Is(err, syscall.ECONNREFUSED)
	u.hungUp = u.hungUp || !decoy && connected && !errors.Is(err, auth.ErrStranger) && !isSilence(err)
	u.stranger = u.stranger || !decoy && errors.Is(err, auth.ErrStranger)
	u.exhausted = u.exhausted || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// call returns a session with peer. It waits for as long as peer's kernel answers, so a paused rank is no error.
func (n *Node) call(ctx context.Context, peer int, purpose Purpose) (*session, error) {
	for attempt := 0; ; {
		began := time.Now()
		s, failure := n.race(ctx, peer, purpose)
		if s != nil {
			var token [1]byte
			err := during(ctx, s.conn, func() (err error) {
				if _, err = s.Write(token[:]); err == nil {
					_, err = io.ReadFull(s, token[:])
				}
				return err
			})
			if err == nil {
				return s, nil
			}
			failure.add(s.conn.RemoteAddr().(*net.TCPAddr).AddrPort(), false, true, err)
			s.close()
		}
		if time.Since(began) < promptly {
			attempt++
		}
		if !failure.hungUp || attempt == redials || ctx.Err() != nil {
			return nil, failure
		}
	}
}

// race tries peer's addresses, each soon after the last, and keeps the first that proves itself.
func (n *Node) race(ctx context.Context, peer int, purpose Purpose) (winner *session, failure *unreachable) {
	type outcome struct {
		address   netip.AddrPort
		session   *session
		connected bool
		err       error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	addresses, outcomes, failure := ranked(n.contacts[peer], n.ours), make(chan outcome), new(unreachable)
	elsewhere := len(addresses) > 0 && !isOurs(addresses[0], n.ours)
	for running := 0; running > 0 || len(addresses) > 0; {
		var next <-chan time.Time
		if len(addresses) > 0 {
			headStart := time.NewTimer(stagger)
			go func(o outcome) {
				o.session, o.err = n.dial(ctx, o.address, peer, purpose, func() {
					o.connected = true
					headStart.Reset(answeredStagger)
				})
				outcomes <- o
			}(outcome{address: addresses[0]})
			addresses, next = addresses[1:], headStart.C
			running++
		}
		select {
		case <-next:
		case o := <-outcomes:
			switch running--; {
			case o.err != nil:
				failure.add(o.address, elsewhere && isOurs(o.address, n.ours), o.connected, o.err)
			case winner == nil:
				winner, addresses = o.session, nil
				cancel()
			default:
				o.session.close()
			}
		}
	}
	return winner, failure
}

func (n *Node) dial(
	ctx context.Context, address netip.AddrPort, peer int, purpose Purpose, connected func(),
) (s *session, err error) {
	dialer := net.Dialer{Timeout: min(connectTime, n.Silence)}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, address)
	if err != nil {
		return nil, err
	}
	connected()
	n.keepAlive(conn)
	descriptors.OpenedConn(conn)
	err = during(ctx, conn, func() (err error) {
		var binding []byte
		if s, binding, err = n.secure(conn, tls.Client); err != nil {
			return err
		}
		return auth.Dial(s, n.Secret, auth.Greeting{From: n.Rank, To: peer, Purpose: uint32(purpose)}, binding)
	})
	if err != nil {
		auth.Close(conn)
		return nil, err
	}
	return s, nil
}

// during runs f, which blocks on conn, until ctx ends. After an error conn is of no more use.
func during(ctx context.Context, conn net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) })
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}
