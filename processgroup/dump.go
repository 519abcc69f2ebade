package processgroup

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"lccl/backends"
	"lccl/internal/trace"
)

// open has this process's groups until they are closed. Its lock is held
// throughout a dump, so that an older one never replaces a newer.
var open = struct {
	sync.Mutex
	groups map[*Group]*lastDump
}{groups: map[*Group]*lastDump{}}

// lastDump is the state in which a failure last had a group dumped.
type lastDump struct {
	directory string
	count     uint64
	pending   int
}

func (g *Group) register() {
	open.Lock()
	defer open.Unlock()
	open.groups[g] = new(lastDump)
}

func (g *Group) unregister() {
	open.Lock()
	defer open.Unlock()
	delete(open.groups, g)
}

// DumpTrace writes the last operations of each of this process's groups into
// directory, for `lccl trace`. The same happens, into LCCL_TRACE_DIR if that is
// set, when a group fails.
func DumpTrace(directory string) error {
	if directory == "" {
		return invalidf("there is no directory for the trace")
	}
	open.Lock()
	defer open.Unlock()
	for g := range open.groups {
		if err := trace.Write(directory, g.dump()); err != nil {
			return backends.Faultf(backends.ErrSystem, nil, "%v", err)
		}
	}
	return nil
}

// dumpFailure dumps the other groups too, as ranks may be waiting for each other in different ones.
func (g *Group) dumpFailure() {
	if g.traceDirectory == "" {
		return
	}
	open.Lock()
	defer open.Unlock()
	for other, last := range open.groups {
		other.mu.Lock()
		now := lastDump{g.traceDirectory, other.recorder.count, other.pending}
		other.mu.Unlock()
		if other != g && now == *last { // a death fails all the groups, one after another
			continue
		}
		*last = now
		if err := trace.Write(g.traceDirectory, other.dump()); err != nil {
			slog.Error("lccl: cannot write the trace into LCCL_TRACE_DIR", "error", err)
			return
		}
	}
}

func (g *Group) dump() trace.Dump {
	host, _ := os.Hostname() // a dump is of use without it
	identity := []byte(g.roster.name)
	if g.device != nil {
		identity = append(identity, g.device.label...)
	}
	d := trace.Dump{
		GroupID: fmt.Sprintf("%.8x", sha256.Sum256(identity)),
		Group:   g.name, Rank: g.rank, Size: g.size, Host: host, PID: os.Getpid(),
		Failure: failureOf(g.comm.Err()),
	}
	for r, global := range g.globalRanks {
		if r != global {
			d.GlobalRanks = g.globalRanks
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	d.Issued, d.Operations, d.WrittenNs = g.issued, g.recorder.operations(), time.Now().UnixNano()
	return d
}

func failureOf(err error) *trace.Failure {
	if err == nil || errors.Is(err, backends.ErrClosed) {
		return nil
	}
	if fault, ok := errors.AsType[*backends.Fault](err); ok {
		return &trace.Failure{Class: fault.Class.Error(), Ranks: slices.Clone(fault.Ranks), Message: fault.Detail}
	}
	return &trace.Failure{Class: "bug", Message: err.Error()}
}
