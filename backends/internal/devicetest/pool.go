package devicetest

import (
	"fmt"
	"net/rpc"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"lccl/internal/subprocess"
)

// hang is how long a rank's process may take over anything. It outlasts the suite's own deadlines.
const hang = 100 * time.Second

// A pool has the ranks' processes, each of which starts when it is first needed.
type pool struct {
	Options
	t     *testing.T
	store string // a URL

	mu        sync.Mutex
	processes map[seat]*process
}

// A seat is a rank's number, in one backend's clique or, without that, in every clique.
type seat struct {
	owner *backend
	rank  int
}

type process struct {
	child  *subprocess.Process
	client *rpc.Client
}

func (p *pool) process(b *backend, rank int) (*process, error) {
	s := seat{rank: rank}
	if p.OneProcess {
		s.rank = 0
	}
	if p.OneWorld {
		s.owner = b
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if running := p.processes[s]; running != nil {
		return running, nil
	}
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(ends[0]), "rank"), os.NewFile(uintptr(ends[1]), "suite")
	defer theirs.Close()
	var env []string
	if p.Env != nil {
		env = p.Env(s.rank)
	}
	child, err := subprocess.Rerun(p.t, strconv.Itoa(s.rank), env, theirs)
	if err != nil {
		ours.Close()
		return nil, err
	}
	p.processes[s] = &process{child, rpc.NewClient(ours)}
	return p.processes[s], nil
}

// stop ends some processes, and fails the test for each that has failed.
func (p *pool) stop(chosen func(seat) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var stopping sync.WaitGroup
	for s, process := range p.processes {
		if chosen(s) {
			delete(p.processes, s)
			stopping.Go(func() {
				process.client.Close()
				if output, err := process.child.Wait(hang); err != nil {
					p.t.Errorf("the process of rank %d: %v\n%s", s.rank, err, output)
				}
			})
		}
	}
	stopping.Wait()
}

func (p *process) call(method string, call Call) (reply Reply, err error) {
	defer time.AfterFunc(hang, p.child.Quit).Stop()
	if err := p.client.Call("Rank."+method, &call, &reply); err != nil {
		return reply, fmt.Errorf("%s in a rank's process: %w", method, err)
	}
	if reply.Failure != nil {
		return reply, reply.Failure
	}
	return reply, nil
}
