package lccl

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
)

// A process is a test's handle on a worker.
type process struct {
	*subprocess.Process
	t       *testing.T
	rank    int
	host    subprocess.Host
	orders  io.Writer
	replies *os.File
	decoder *json.Decoder
	killed  bool
}

// A job is some of the processes of a clique.
type job []*process

// startJob starts a worker with each of settings, which are NAME=value separated by spaces.
func startJob(t *testing.T, settings ...string) job { return startJobOn(t, nil, settings...) }

// startJobOn is startJob with a host for each rank. With none, they use the test's loopback interface.
func startJobOn(t *testing.T, hosts []subprocess.Host, settings ...string) (j job) {
	unavailable.SkipIfQuick(t)
	path := filepath.Join(t.TempDir(), "store")
	for rank, own := range settings {
		p := &process{t: t, rank: rank}
		if hosts != nil {
			p.host = hosts[rank]
		} else {
			own += " LCCL_SOCKET_IFNAME=lo"
		}
		description, err := json.Marshal(worker{Rank: rank, Size: len(settings), StorePath: path})
		require.NoError(t, err)
		cmd := subprocess.Self("worker", string(description))
		cmd.Env = slices.DeleteFunc(cmd.Env, func(v string) bool { return strings.HasPrefix(v, "LCCL_") })
		cmd.Env = append(cmd.Env, strings.Fields(own)...)
		replies, theirs, err := os.Pipe()
		require.NoError(t, err)
		cmd.ExtraFiles = []*os.File{theirs}
		orders, err := cmd.StdinPipe()
		require.NoError(t, err)
		p.Process, err = p.host.Start(cmd)
		require.NoError(t, errors.Join(err, theirs.Close()))
		p.orders, p.replies, p.decoder = orders, replies, json.NewDecoder(replies)
		t.Cleanup(func() {
			defer replies.Close()
			if _ = orders.Close(); t.Failed() {
				p.kill()
			}
			output, err := p.Wait(2 * patienceOfTests)
			if !p.killed {
				assert.NoError(t, err, "rank %d: %s", rank, output)
			}
			assert.NotRegexp(t, "DATA RACE|panic|fatal", output, "rank %d", rank)
		})
		j = append(j, p)
	}
	j.must(order{Do: "nothing"})
	return j
}

var connectOrder = order{Do: "connect"}

func (p *process) tell(o order) { require.NoError(p.t, json.NewEncoder(p.orders).Encode(o)) }

func (p *process) hear() (r reply) {
	require.NoError(p.t, p.replies.SetReadDeadline(time.Now().Add(2*patienceOfTests)))
	require.NoError(p.t, p.decoder.Decode(&r), "rank %d", p.rank)
	return r
}

func (p *process) must(o order) reply { return job{p}.must(o)[0] }

func (p *process) kill() {
	p.killed = true
	p.Signal(unix.SIGKILL)
}

func (p *process) stop()   { require.NoError(p.t, p.Stop()) }
func (p *process) resume() { p.Signal(unix.SIGCONT) }

func (j job) do(o order) (replies []reply) {
	for _, p := range j {
		p.tell(o)
	}
	for _, p := range j {
		replies = append(replies, p.hear())
	}
	return replies
}

func (j job) must(o order) []reply {
	j[0].t.Helper()
	replies := j.do(o)
	for i, r := range replies {
		require.Empty(j[i].t, r.Err, "rank %d, told to %v; all replied %+v", j[i].rank, o, replies)
	}
	return replies
}

func (j job) without(rank int) job { return slices.Delete(slices.Clone(j), rank, rank+1) }

// sums checks all-reduces that take the small and the large path.
func (j job) sums() {
	j[0].t.Helper()
	for _, n := range []int{1, 1000, 70_001} {
		j.must(order{Do: "sum", N: n})
	}
}

func (j job) pass(from, to int) {
	j[to].tell(order{Do: "recv", N: from})
	j[from].must(order{Do: "send", N: to})
	require.Equal(j[to].t, reply{N: from}, j[to].hear())
}

// limit sets one of the process's soft limits.
func (p *process) limit(resource int, value uint64) {
	var old unix.Rlimit
	require.NoError(p.t, unix.Prlimit(p.Pid(), resource, nil, &old))
	require.NoError(p.t, unix.Prlimit(p.Pid(), resource, &unix.Rlimit{Cur: value, Max: old.Max}, nil))
}

// descriptorsOf returns what a process has open, sorted.
func descriptorsOf(t testing.TB, pid int) (targets []string) {
	directory := fmt.Sprintf("/proc/%d/fd", pid)
	entries, err := os.ReadDir(directory)
	require.NoError(t, err)
	for _, entry := range entries {
		if target, err := os.Readlink(filepath.Join(directory, entry.Name())); err == nil {
			targets = append(targets, target)
		}
	}
	slices.Sort(targets)
	return targets
}

// socketsOf counts a process's TCP sockets.
func socketsOf(t testing.TB, pid int) (listening, connected int) {
	const stateColumn, inodeColumn, listenState = 3, 9, "0A"
	states := map[string]string{}
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table)) // a kernel may lack IPv6
		for line := range strings.Lines(string(text)) {
			columns := strings.Fields(line)
			states["socket:["+columns[inodeColumn]+"]"] = columns[stateColumn]
		}
	}
	for _, target := range descriptorsOf(t, pid) {
		if state := states[target]; state == listenState {
			listening++
		} else if state != "" {
			connected++
		}
	}
	return listening, connected
}

func (p *process) mappings() int {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.Pid()))
	require.NoError(p.t, err)
	return bytes.Count(text, []byte("memfd:lccl"))
}
