package store

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"lccl/internal/descriptors"
)

// serverTimes bound how long a server waits for its clients.
type serverTimes struct {
	stall  time.Duration // for a hello, or for a frame that has begun to cross in either direction
	linger time.Duration // at close, for connected clients to finish
	rejoin time.Duration // see admit
}

var defaultServerTimes = serverTimes{stall: time.Minute, linger: 3 * time.Second, rejoin: 2 * time.Second}

// hosted holds this process's servers by the address that they listen on, so
// that rank 0 can have one store open several times, as the other ranks can.
var hosted = struct {
	sync.Mutex
	servers map[string]*tcpServer
}{servers: map[string]*tcpServer{}}

// A tcpServer serves a table, and is rank 0's driver for it.
type tcpServer struct {
	*table
	times    serverTimes
	listener *net.TCPListener
	address  string // its key in hosted
	opens    int    // guarded by hosted's lock

	accepting chan struct{}   // closed when the accept loop has ended
	serving   context.Context // its end drops all connections
	stop      context.CancelFunc
	sessions  sync.WaitGroup

	ranksMu  sync.Mutex
	ranks    map[uint32]int // open connections of each rank that has had one since rank 0 last opened
	reopened chan struct{}  // closed, and replaced, when rank 0 opens the store again
}

func host(ctx context.Context, address string) (*tcpServer, error) {
	address = listenAddress(address)
	hosted.Lock()
	defer hosted.Unlock()
	if s := hosted.servers[address]; s != nil {
		s.reopen()
		return s, nil
	}
	s, err := listen(ctx, address, defaultServerTimes)
	if err == nil {
		hosted.servers[address] = s
	}
	return s, err
}

// listenAddress keeps a store that is named by a loopback address on this host.
// Any other listens everywhere: a host's own name often resolves to loopback,
// and its public address may belong to a NAT.
func listenAddress(address string) string {
	name, port, _ := net.SplitHostPort(address)
	if ip, _ := netip.ParseAddr(name); ip.IsLoopback() || strings.EqualFold(name, "localhost") {
		return address
	}
	return ":" + port
}

func listen(ctx context.Context, address string, times serverTimes) (*tcpServer, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%w; choose a free port (under torchrun, MASTER_PORT is taken: give no URL)", err)
	} else if err != nil {
		return nil, err
	}
	s := &tcpServer{
		table:     newTable(),
		times:     times,
		listener:  listener.(*net.TCPListener),
		address:   address,
		opens:     1,
		accepting: make(chan struct{}),
		ranks:     map[uint32]int{},
		reopened:  make(chan struct{}),
	}
	descriptors.OpenedConn(s.listener)
	s.serving, s.stop = context.WithCancel(context.Background())
	go s.accept()
	return s, nil
}

func (s *tcpServer) accept() {
	defer close(s.accepting)
	for {
		conn, err := s.listener.AcceptTCP()
		switch {
		case err == nil:
			client := newSocket(conn)
			s.sessions.Go(func() { s.serve(client) })
		case errors.Is(err, net.ErrClosed):
			return
		default: // out of descriptors or memory, which may pass
			time.Sleep(50 * time.Millisecond)
		}
	}
}

func (s *tcpServer) close() error {
	last, err := s.release()
	if last {
		<-s.accepting
		timer := time.AfterFunc(s.times.linger, s.stop)
		s.sessions.Wait()
		timer.Stop()
		s.stop()
	}
	return err
}

// release undoes one open. The last frees the port at once, for the next server.
func (s *tcpServer) release() (last bool, err error) {
	hosted.Lock()
	defer hosted.Unlock()
	if s.opens--; s.opens > 0 {
		return false, nil
	}
	delete(hosted.servers, s.address)
	descriptors.ClosingConn(s.listener)
	return true, s.listener.Close()
}

// reopen needs hosted's lock.
func (s *tcpServer) reopen() {
	s.opens++
	s.ranksMu.Lock()
	defer s.ranksMu.Unlock()
	for rank, connections := range s.ranks {
		if connections == 0 {
			delete(s.ranks, rank)
		}
	}
	close(s.reopened)
	s.reopened = make(chan struct{})
}

// admit reports whether a rank may join, in which case it must leave later.
//
// When all ranks close a store and open the next at the same address, some get
// here before rank 0 has closed, and would join a server that is about to go.
// So a rank that has already left is held until rank 0 shows what it will do. If
// it is turned away, it tries again and finds the next server.
func (s *tcpServer) admit(rank uint32) bool {
	s.ranksMu.Lock()
	connections, known := s.ranks[rank]
	reopened := s.reopened
	s.ranksMu.Unlock()
	if known && connections == 0 {
		select {
		case <-s.accepting:
			return false
		case <-reopened:
		case <-time.After(s.times.rejoin):
		}
	}
	select {
	case <-s.accepting:
		return false
	default:
		s.count(rank, 1)
		return true
	}
}

func (s *tcpServer) leave(rank uint32) { s.count(rank, -1) }

func (s *tcpServer) count(rank uint32, change int) {
	const maxRemembered = 1 << 16
	s.ranksMu.Lock()
	defer s.ranksMu.Unlock()
	if s.ranks[rank] += change; s.ranks[rank] == 0 && len(s.ranks) > maxRemembered {
		delete(s.ranks, rank)
	}
}

func (s *tcpServer) serve(conn *socket) {
	defer conn.hangUp()
	defer context.AfterFunc(s.serving, conn.hangUp)()
	if conn.SetDeadline(time.Now().Add(s.times.stall)) != nil {
		return
	}
	rank, err := readHello(conn)
	if errors.Is(err, errVersion) {
		_, _ = conn.Write(encodeHello(0)) // lets the client name both versions
	}
	if err != nil || !s.admit(rank) {
		return
	}
	client := &session{table: s.table, conn: conn, stall: s.times.stall, waits: map[uint64]context.CancelFunc{}}
	ctx, cancel := context.WithCancel(s.serving)
	client.write(encodeHello(0))
	client.run(ctx)
	s.leave(rank)
	cancel()
	conn.hangUp()
	client.waiting.Wait()
}
