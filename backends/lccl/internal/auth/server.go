package auth

import (
	"container/list"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"lccl/internal/descriptors"
)

const (
	// handshakeTime is how long a caller has to prove itself. A rank that was
	// too slow, because it was paused, calls again.
	handshakeTime = 5 * time.Second
	// maxCallers bounds the handshakes in progress. One more turns away the
	// oldest, so silent strangers cannot keep a rank out.
	maxCallers = 256
	// acceptPause follows a failed accept, which mostly means that descriptors ran out.
	acceptPause = 20 * time.Millisecond
	// starvedTime is how long a caller may wait for a descriptor before that counts as a failure.
	starvedTime = time.Second
)

// A Conn is a connection that has a descriptor.
type Conn interface {
	net.Conn
	syscall.Conn
}

// A Listener is a listener that has a descriptor, and whose connections are Conns.
type Listener interface {
	net.Listener
	syscall.Conn
}

// A Server answers a listener's callers, in bounded time and memory.
type Server struct {
	listener Listener
	running  sync.WaitGroup
	starved  atomic.Pointer[func(error)]

	mu      sync.Mutex
	callers list.List // of Conn, oldest first
}

// Open takes over listener, and runs handshake for each caller on a goroutine of
// its own. If that returns a function, the function takes over the connection,
// which no longer has a deadline. Otherwise the connection is closed.
func Open(listener Listener, handshake func(Conn) (keep func())) *Server {
	g := &Server{listener: listener}
	descriptors.OpenedConn(listener)
	g.running.Go(func() {
		defer g.turnAwayAll()
		var waited time.Duration
		for {
			conn, err := listener.Accept()
			if waited += acceptPause; err == nil || !g.isStarving() {
				waited = 0
			}
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				if f := g.starved.Load(); f != nil && waited >= starvedTime {
					(*f)(err)
				}
				time.Sleep(acceptPause)
			default:
				g.admit(conn.(Conn), handshake)
			}
		}
	})
	return g
}

// OnStarved has f called, again and again until Close returns, while callers cannot be accepted.
func (g *Server) OnStarved(f func(error)) { g.starved.Store(&f) }

// isStarving reports whether a failed accept has left a caller waiting (Linux fails it even if there
// is none), and no handshake is about to free a descriptor, so that strangers are not the cause.
func (g *Server) isStarving() (starving bool) {
	if raw, err := g.listener.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // fails only if the listener is closed
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			starving = n > 0
		})
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return starving && g.callers.Len() == 0
}

func (g *Server) admit(conn Conn, handshake func(Conn) func()) {
	descriptors.OpenedConn(conn)
	_ = conn.SetDeadline(time.Now().Add(handshakeTime)) // fails only if conn is closed
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.callers.Len() == maxCallers {
		turnAway(g.callers.Remove(g.callers.Front()))
	}
	entry := g.callers.PushBack(conn)
	g.running.Go(func() {
		keep := handshake(conn)
		g.mu.Lock()
		g.callers.Remove(entry)
		g.mu.Unlock()
		if keep == nil {
			Close(conn)
			return
		}
		_ = conn.SetDeadline(time.Time{})
		keep()
	})
}

func turnAway(caller any) { _ = caller.(Conn).SetDeadline(time.Unix(1, 0)) }

func (g *Server) turnAwayAll() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for entry := g.callers.Front(); entry != nil; entry = entry.Next() {
		turnAway(entry.Value)
	}
}

// Refuse stops listening, and turns away those who have yet to prove themselves.
func (g *Server) Refuse() {
	descriptors.ClosingConn(g.listener)
	_ = g.listener.Close() // fails only if it is closed already
}

// Close refuses, and returns when no handshake is running, nor a function that one has returned.
func (g *Server) Close() {
	g.Refuse()
	g.running.Wait()
}

// Close closes a connection that was recorded as ours.
func Close(conn Conn) {
	descriptors.ClosingConn(conn)
	_ = conn.Close() // nothing is buffered on our side of the kernel
}
