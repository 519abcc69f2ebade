package status

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/descriptors"
	"lccl/internal/entropy"
	"lccl/internal/trace"
)

// Anyone can list, call or take the name of an abstract socket. So both ends ask the kernel who the
// other is, and a name has a random part, so that no one can take it first.
const socketName = "@lccl-status-%d-%d-%x-%x"

// A socket is where a process of this host says that it answers.
type socket struct {
	name string
	// pid is as the process itself sees it, which in a container may differ from what we see.
	user, pid int
	process   backends.Incarnation
}

func listen(process backends.Incarnation) (*net.UnixListener, error) {
	name := fmt.Sprintf(socketName, os.Geteuid(), os.Getpid(), uint64(process), entropy.Uint64())
	return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
}

// listSockets returns those of this network namespace.
func listSockets() (sockets []socket, err error) {
	table, err := os.Open("/proc/net/unix")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	const listening = "00010000" // an accepted connection has the name too
	lines := bufio.NewScanner(table)
	for lines.Scan() {
		if fields := strings.Fields(lines.Text()); len(fields) == 8 && fields[3] == listening {
			s := socket{name: fields[7]}
			if _, err := fmt.Sscanf(s.name, socketName, &s.user, &s.pid, &s.process, new(uint64)); err == nil {
				sockets = append(sockets, s)
			}
		}
	}
	return sockets, lines.Err()
}

// A localConn is a connection that a forked child closes.
type localConn struct{ *net.UnixConn }

func newLocalConn(conn *net.UnixConn) localConn {
	descriptors.OpenedConn(conn)
	return localConn{conn}
}

func (c localConn) Close() error {
	descriptors.ClosingConn(c.UnixConn)
	return c.UnixConn.Close()
}

// peer returns the credentials of the other end, or nil.
func (c localConn) peer() (peer *unix.Ucred) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // fails only if c is closed
			if found, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				peer = found
			}
		})
	}
	return peer
}

// mayAsk reports whether a user is answered by a process of owner's.
func mayAsk(user, owner int) bool { return user == owner || user == 0 }

// ask takes a listener that is not the user's whom its name gives for none at all.
func (s socket) ask(ctx context.Context, q question) answer {
	raw, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: s.name})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return gone()
	} else if err != nil {
		return answer{Silence: unanswered("%v", errors.Unwrap(err))}
	}
	conn := newLocalConn(raw)
	defer conn.Close()
	peer := conn.peer()
	if peer == nil || int(peer.Uid) != s.user {
		return gone()
	}
	// The kernel accepts a call for a process that is stopped, and there is no need to wait for that one.
	a := answer{Silence: &trace.Silence{Reason: trace.Stopped}}
	if stateOf(peer.Pid) != 'T' {
		a = exchange(ctx, conn, q)
	}
	switch {
	case a.Silence == nil || a.Version != 0: // it has answered, if only with the news of a process further on
	case len(q.Route) > 0:
		a.Silence = unanswered("nor does pid %d on %s, through which it was asked", s.pid, hostname())
	default:
		if state := stateOf(peer.Pid); state == 'T' || state == 't' {
			a.Silence = &trace.Silence{Reason: trace.Stopped}
		}
		a.Silence.Host, a.Silence.PID = hostname(), s.pid
	}
	return a
}

func gone() answer { return answer{Silence: &trace.Silence{Reason: trace.Gone}} }

// stateOf returns the kernel's letter for a process, or 0: 'T' if a signal has stopped it, and 't' if a tracer has.
func stateOf(pid int32) byte {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The state follows the command, which is in parentheses and may contain them.
	if i := strings.LastIndex(string(stat), ") "); i >= 0 && i+2 < len(stat) {
		return stat[i+2]
	}
	return 0
}

func hostname() string {
	host, _ := os.Hostname() // an answer is of use without it
	return host
}

// askAny asks at each of one process's sockets, until one is genuine.
func askAny(ctx context.Context, sockets []socket, q question) answer {
	for _, s := range sockets {
		if a := s.ask(ctx, q); a.Silence == nil || a.Silence.Reason != trace.Gone || a.Version != 0 {
			return a
		}
	}
	return gone()
}

// askNeighbor asks another process of this host and user.
func askNeighbor(ctx context.Context, process backends.Incarnation, q question) answer {
	sockets, err := listSockets()
	if err != nil {
		return answer{Silence: unanswered("%v", err)}
	}
	return askAny(ctx, byProcess(sockets, os.Geteuid())[process], q)
}

func byProcess(sockets []socket, user int) map[backends.Incarnation][]socket {
	sorted := map[backends.Incarnation][]socket{}
	for _, s := range sockets {
		if s.user == user {
			sorted[s.process] = append(sorted[s.process], s)
		}
	}
	return sorted
}
