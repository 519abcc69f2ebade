package store

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/url"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
)

func startRedis(t *testing.T, args ...string) (address string, kill func()) {
	unavailable.SkipIfQuick(t)
	if _, err := exec.LookPath("redis-server"); err != nil {
		unavailable.Skipf(t, "the Redis store is not tested: redis-server is not on PATH")
	}
	address = freeAddress(t, "127.0.0.1")
	_, port, _ := net.SplitHostPort(address)
	args = append([]string{"--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", t.TempDir()}, args...)
	kill = startProcess(t, subprocess.Command("redis-server", args...))
	eventually(t, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address, kill
}

func inspect(t *testing.T, address string) *redis.Client {
	admin := redis.NewClient(&redis.Options{Addr: address, ReadTimeout: patience})
	t.Cleanup(func() { require.NoError(t, admin.Close()) })
	return admin
}

func awaitBlockedClients(t *testing.T, admin *redis.Client, count string) {
	t.Helper()
	eventually(t, func() bool { return admin.InfoMap(t.Context(), "clients").Item("Clients", "blocked_clients") == count })
}

// A cutter is a proxy that can lose a reply, and its connection, after Redis has acted.
type cutter struct {
	address string
	replies atomic.Int64
	next    atomic.Pointer[func()] // if set, runs in place of the next reply
}

func startCutter(t *testing.T, target string) *cutter {
	c := &cutter{}
	c.address = serveLoopback(t, func(client net.Conn) {
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		requests := background(func() error {
			_, _ = io.Copy(server, client)
			return server.Close()
		})
		_, _ = io.Copy(replyFilter{c, client}, server)
		_ = client.(*net.TCPConn).SetLinger(0) // a reset, which is harder on the client than an end of file
		_ = client.Close()
		<-requests
	})
	return c
}

type replyFilter struct {
	*cutter
	client net.Conn
}

func (f replyFilter) Write(reply []byte) (int, error) {
	if meanwhile := f.next.Swap(nil); meanwhile != nil {
		(*meanwhile)()
		return 0, io.ErrClosedPipe
	}
	f.replies.Add(1)
	return f.client.Write(reply)
}

func TestRedisWritesOnceDespiteALostReply(t *testing.T) {
	address, _ := startRedis(t)
	proxy := startCutter(t, address)
	s, other := mustOpen(t, "redis://"+proxy.address, 0), mustOpen(t, "redis://"+address, 1)
	ctx := within(t, patience)
	mustSet(t, s, "key", "10") // also loads the script
	// Before the repeat, another client checks that the write was applied, and overwrites it.
	loseNextReply := func(applied, overwrite string) {
		require.Nil(t, proxy.next.Swap(new(func() {
			current, _, err := other.CompareAndSet(ctx, "key", []byte(applied), []byte(overwrite))
			assert.NoError(t, err)
			assert.Equal(t, overwrite, string(current))
		})))
	}

	loseNextReply("15", "100")
	sum, err := s.Add(ctx, "key", 5)
	require.NoError(t, err)
	assert.EqualValues(t, 15, sum)
	requireValue(t, other, "key", "100")

	loseNextReply("1000", "0")
	require.NoError(t, Append(ctx, s, "key", []byte("0")))
	requireValue(t, other, "key", "0")

	loseNextReply("mine", "theirs")
	mustSet(t, s, "key", "mine")
	requireValue(t, other, "key", "theirs")

	loseNextReply("won", "moved on")
	current, _, err := s.CompareAndSet(ctx, "key", []byte("theirs"), []byte("won"))
	require.NoError(t, err)
	assert.Equal(t, "won", string(current))
	requireValue(t, other, "key", "moved on")

	loseNextReply("", "reborn")
	existed, err := s.Delete(ctx, "key")
	require.NoError(t, err)
	assert.True(t, existed)
	requireValue(t, other, "key", "reborn")
}

func TestRedisDoesNotRepeatAWriteWhoseReceiptWasEvicted(t *testing.T) {
	address, _ := startRedis(t)
	proxy, admin, ctx := startCutter(t, address), inspect(t, address), within(t, patience)
	s := mustOpen(t, "redis://"+proxy.address, 0)
	mustSet(t, s, "key", "10")
	proxy.next.Store(new(func() { assert.NoError(t, admin.Del(ctx, admin.Keys(ctx, "*:receipt:*").Val()...).Err()) }))
	_, err := s.Add(ctx, "key", 5)
	require.ErrorContains(t, err, "may or may not have happened")
	requireValue(t, s, "key", "15")

	// A writer with no receipt, as a new or long idle one, still survives a dropped connection.
	require.NoError(t, admin.ClientKillByFilter(ctx, "TYPE", "normal").Err())
	sum, err := s.Add(ctx, "key", 5)
	require.NoError(t, err)
	assert.EqualValues(t, 20, sum)
}

func TestRedisSurvivesAResetDuringTheLogin(t *testing.T) {
	address, _ := startRedis(t)
	proxy := startCutter(t, address)
	proxy.next.Store(new(func() {}))
	mustSet(t, mustOpen(t, "redis://"+proxy.address, 0), "key", "value")
	assert.Nil(t, proxy.next.Load())
}

func TestRedisWaitsInTheServerAndAcrossReconnects(t *testing.T) {
	address, _ := startRedis(t)
	proxy, admin := startCutter(t, address), inspect(t, address)
	s := mustOpen(t, "redis://"+proxy.address, 0)
	blocked := startWait(t, s, "key")
	awaitBlockedClients(t, admin, "1")
	// Redis 8 counts a blocking command only once it has returned, so the proxy does the counting.
	replies := proxy.replies.Load()
	time.Sleep(100 * time.Millisecond)
	assert.Equal(t, replies, proxy.replies.Load(), "the client polls")

	require.NoError(t, admin.ClientKillByFilter(t.Context(), "TYPE", "normal").Err())
	awaitBlockedClients(t, admin, "1")
	proxy.next.Store(new(func() {})) // loses the wake-up itself
	mustSet(t, mustOpen(t, "redis://"+address, 1), "key", "value")
	require.NoError(t, <-blocked)
	assert.Nil(t, proxy.next.Load())

	require.ErrorIs(t, s.Wait(within(t, 50*time.Millisecond), "never"), context.DeadlineExceeded)
	awaitBlockedClients(t, admin, "0")
}

func TestRedisPasswords(t *testing.T) {
	const password = "secret/@:%#? word"
	at := func(address string, user *url.Userinfo) string { return "redis://" + user.String() + "@" + address }
	// The user has only the rights that the docs ask for.
	address, _ := startRedis(t, "--requirepass", password, "--user", "trainer", "on", ">secret2", "~lccl:*",
		"+@scripting", "+@stream", "+@hash", "+ping", "+select", "+exists", "+del", "+pexpire", "+persist")
	limited := mustOpen(t, at(address, url.UserPassword("trainer", "secret2"))+"/1", 0)
	for _, key := range writeEveryWay(t, limited) {
		_, err := limited.Delete(within(t, patience), key)
		require.NoError(t, err)
		requireAbsent(t, limited, key)
	}
	mustSet(t, mustOpen(t, at(address, url.UserPassword("", password)), 0), "key", "value")
	requireValue(t, mustOpen(t, at(address, url.UserPassword("trainer", "secret2")), 0), "key", "value")

	for url, variable := range map[string]string{
		"redis://" + address:                        " " + password + "\n",
		"redis://trainer@" + address:                "secret2",
		"redis://trainer:@" + address:               "secret2",
		at(address, url.UserPassword("", password)): "the URL's comes first",
	} {
		requireValue(t, mustOpenWith(t, url, "LCCL_REDIS_PASSWORD="+variable), "key", "value")
	}

	quoting, _ := startRedis(t, "--rename-command", "HELLO", "", "--rename-command", "AUTH", "")
	for url, want := range map[string]string{
		"redis://" + address:                                "NOAUTH",
		at(address, url.UserPassword("", "secret3")):        "WRONGPASS",
		at(address, url.UserPassword("", password)) + "/99": "out of range",
		at(quoting, url.User(strings.Repeat("secret", 50))): "unknown command",
	} {
		_, err := Open(within(t, patience), url, 0)
		require.ErrorContains(t, err, want)
		assert.NotErrorIs(t, err, context.DeadlineExceeded)
		assert.NotContains(t, err.Error(), "secret")
	}
	for server, want := range map[string]string{address: "WRONGPASS", quoting: "unknown command"} {
		_, err := OpenWithEnv(within(t, patience), "redis://"+server, environment("LCCL_REDIS_PASSWORD=secret3"), 0)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func selfSigned(t *testing.T) (certPath, keyPath string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
	template.Subject.CommonName = "test"
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	return fileWith(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		fileWith(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}))
}

func TestRedisOverTLS(t *testing.T) {
	cert, key := selfSigned(t)
	address := freeAddress(t, "127.0.0.1")
	_, port, _ := net.SplitHostPort(address)
	startRedis(t, "--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no")

	s := mustOpen(t, "rediss://"+address+"?cacert="+url.QueryEscape(cert), 0)
	require.ErrorIs(t, s.Wait(within(t, 50*time.Millisecond), "key"), context.DeadlineExceeded)
	mustSet(t, s, "key", "value")
	requireValue(t, s, "key", "value")

	_, err := Open(within(t, patience), "rediss://"+address, 0)
	assert.ErrorContains(t, err, "unknown authority")
	_, err = Open(within(t, patience), "rediss://localhost:"+port+"?cacert="+url.QueryEscape(cert), 0)
	assert.ErrorAs(t, err, new(x509.HostnameError))

	// Each opening reads the variables anew, and none is trusted once it has been unset.
	requireValue(t, mustOpenWith(t, "rediss://"+address, "SSL_CERT_FILE="+cert+"\n"), "key", "value")
	requireValue(t, mustOpenWith(t, "rediss://"+address, "SSL_CERT_DIR=/absent:"+filepath.Dir(cert)), "key", "value")
	for settings, want := range map[string]string{"": "unknown authority", "SSL_CERT_FILE=" + key: "SSL_CERT_FILE: "} {
		_, err = OpenWithEnv(within(t, patience), "rediss://"+address, environment(settings), 0)
		assert.ErrorContains(t, err, want)
	}
}

// openImpatient opens a Redis store that gives up on its server after limit.
func openImpatient(ctx context.Context, url string, limit time.Duration) (Client, error) {
	place, err := parseURL(url, environment(""), 0)
	if err != nil {
		return nil, err
	}
	place.(*redisLocation).patience = limit
	return open(ctx, place, environment(""))
}

func TestRedisCallsFailInTimeOnceTheServerIsSilent(t *testing.T) {
	const limit = 2 * time.Second
	address, _ := startRedis(t)
	admin, ctx := inspect(t, address), within(t, patience)
	pid, err := strconv.Atoi(admin.InfoMap(ctx, "server").Item("Server", "process_id"))
	require.NoError(t, err)
	s, err := openImpatient(ctx, "redis://"+address, limit)
	require.NoError(t, err)
	defer s.Close()
	blocked := startWait(t, s, "never")
	select {
	case err := <-blocked:
		require.FailNow(t, "a wait gave up on a healthy server", "%v", err)
	case <-time.After(limit + limit/4):
	}

	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	stopped := time.Now()
	large := background(func() error { return s.Set(ctx, "large", make([]byte, MaxValueSize)) })
	checked := background(func() error { _, err := s.Check(ctx, "key"); return err })
	for _, call := range []<-chan error{blocked, checked, large} {
		require.ErrorContains(t, <-call, "unavailable for 2s")
		assert.Greater(t, time.Since(stopped), limit/2)
		assert.Less(t, time.Since(stopped), 2*limit)
	}
	require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
	mustSet(t, s, "key", "value")
}

// redisOutage waits on a server that is about to die, and succeeds if it is told so.
func redisOutage(ctx context.Context, args []string) error {
	s, err := openImpatient(ctx, args[0], time.Second)
	if err != nil {
		return err
	}
	if err := s.Wait(ctx, "never"); ctx.Err() != nil || !errors.As(err, new(net.Error)) && !errors.Is(err, io.EOF) {
		return errors.Join(errors.New("want a network error"), err)
	}
	return s.Close()
}

func TestRedisOutageEndsInAnErrorAndPrintsNothing(t *testing.T) {
	address, kill := startRedis(t)
	var output bytes.Buffer
	cmd := subprocess.Self("redis-outage", "redis://"+address)
	cmd.Stdout, cmd.Stderr = &output, &output
	done := background(cmd.Run)
	awaitBlockedClients(t, inspect(t, address), "1")
	kill()
	assert.NoError(t, <-done)
	assert.Empty(t, output.String())
}
