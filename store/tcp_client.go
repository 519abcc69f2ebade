package store

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"lccl/internal/poll"
)

type tcpLocation struct {
	address string
	rank    int
}

func (l tcpLocation) name() string { return "TCP store at " + l.address }

func (l tcpLocation) open(ctx context.Context) (driver, error) {
	if l.rank == 0 {
		return host(ctx, l.address)
	}
	var conn *socket
	err := retry(ctx, isNetworkError, func() (err error) {
		if conn, err = dial(ctx, l.address); err != nil {
			return fmt.Errorf("rank 0, which serves the store, cannot be reached: %w", err)
		}
		return l.greet(ctx, conn)
	})
	if err != nil {
		return nil, err
	}
	return newTCPClient(conn), nil
}

func (l tcpLocation) greet(ctx context.Context, conn *socket) error {
	err := conn.during(ctx, func() error {
		if _, err := conn.Write(encodeHello(l.rank)); err != nil {
			return err
		}
		_, err := readHello(conn)
		return err
	})
	if err != nil && (isNetworkError(err) || ctx.Err() != nil) {
		return fmt.Errorf("the port is open, but no lccl store answers there: %w", err)
	}
	return err
}

// A tcpClient carries any number of calls at once over one connection. It never
// reconnects: the store lives in rank 0's memory, so a new server would be a different store.
type tcpClient struct {
	conn    *socket
	alive   context.Context // its cause is the connection's first failure
	fail    context.CancelCauseFunc
	running sync.WaitGroup

	// Only send writes to conn, so a caller that gives up cannot leave half a frame.
	requests chan []byte

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]chan reply
}

func newTCPClient(conn *socket) *tcpClient {
	c := &tcpClient{conn: conn, requests: make(chan []byte), pending: map[uint64]chan reply{}}
	c.alive, c.fail = context.WithCancelCause(context.Background())
	for _, loop := range []func() error{c.send, c.receive} {
		c.running.Go(func() {
			c.fail(fmt.Errorf("lost the connection to rank 0, which has closed the store or died: %w", loop()))
			conn.hangUp()
		})
	}
	return c
}

// close gives the server a moment to hang up first, which shows that it has seen
// this rank leave. Otherwise the rank's next hello could overtake that; see admit.
func (c *tcpClient) close() error {
	if c.conn.CloseWrite() == nil {
		poll.Sleep(c.alive, time.Second)
	}
	c.conn.hangUp()
	c.running.Wait()
	return nil
}

func (c *tcpClient) do(ctx context.Context, r request) (entry, error) {
	replies := make(chan reply, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.pending[id] = replies
	c.mu.Unlock()
	defer c.take(id)

	if err := c.submit(ctx, id, r); err != nil {
		return entry{}, err
	}
	select {
	case got := <-replies:
		return got.entry, got.err
	case <-ctx.Done():
		if r.op.blocks() {
			// The caller cannot wait for send. If the connection fails first, the server's wait ends with it.
			c.running.Go(func() { _ = c.submit(context.Background(), id, request{op: opCancel}) })
		}
		return entry{}, ctx.Err()
	case <-c.alive.Done():
		if len(replies) == 0 {
			return entry{}, context.Cause(c.alive)
		}
		got := <-replies
		return got.entry, got.err
	}
}

// take removes a pending call, and returns where its reply goes, or nil.
func (c *tcpClient) take(id uint64) chan reply {
	c.mu.Lock()
	defer c.mu.Unlock()
	replies := c.pending[id]
	delete(c.pending, id)
	return replies
}

// submit hands a request to send.
func (c *tcpClient) submit(ctx context.Context, id uint64, r request) error {
	select {
	case c.requests <- encodeRequest(id, r):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-c.alive.Done():
		return context.Cause(c.alive)
	}
}

func (c *tcpClient) send() error {
	for {
		select {
		case frame := <-c.requests:
			// After EPIPE, receive sees the connection end. That error may only mean that close has
			// overtaken a cancellation, and then close must still wait for the server.
			if _, err := c.conn.Write(frame); err != nil && !errors.Is(err, syscall.EPIPE) {
				return err
			}
		case <-c.alive.Done():
			return context.Cause(c.alive)
		}
	}
}

func (c *tcpClient) receive() error {
	in := bufio.NewReader(c.conn)
	for {
		got, err := readReply(in)
		if err != nil {
			return err
		}
		if replies := c.take(got.id); replies != nil {
			replies <- got
		}
	}
}
