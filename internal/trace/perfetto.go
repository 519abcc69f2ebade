package trace

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
)

// timelineFormat is the version of the exported file's tracks and arguments.
const timelineFormat = 1

// Export writes the dumps in directory to path, as trace event JSON for Perfetto.
func Export(directory, path string) error {
	r, err := read(directory)
	if err != nil {
		return err
	}
	write := replaceFile
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() { // such as /dev/stdout
		write = fillFile
	}
	if err := write(path, r.export); err != nil {
		return fmt.Errorf("cannot write the timeline: %w", err)
	}
	return nil
}

// An event is one of Chrome's trace event format. Its times are microseconds.
type event struct {
	Name     string      `json:"name"`
	Phase    string      `json:"ph"`
	Process  int         `json:"pid"`
	Track    int         `json:"tid,omitempty"`
	Time     json.Number `json:"ts,omitempty"`
	Duration json.Number `json:"dur,omitempty"`
	Args     any         `json:"args"`
}

// A timeline writes events. Its writer keeps the first error until it is flushed.
type timeline struct {
	out *bufio.Writer
	// Times count from originNs, as readers hold them in floating point.
	originNs  int64
	separator string
	// lastID numbers processes and tracks together: Perfetto takes a track with a process's number for its main thread.
	lastID int
}

func (r *reading) export(w io.Writer) error {
	runs := sortIntoRuns(r.records)
	t := &timeline{out: bufio.NewWriter(w), originNs: math.MaxInt64}
	for _, record := range r.records {
		t.originNs = min(t.originNs, record.WrittenNs)
		for i := range record.Operations {
			t.originNs = min(t.originNs, record.Operations[i].IssuedNs)
		}
	}
	fmt.Fprintf(t.out, `{"metadata":{"lccl_timeline_format":%d,"origin_ns":"%d"},"traceEvents":[`, timelineFormat, t.originNs)
	for i, run := range slices.Backward(runs) {
		for _, p := range run.processes {
			widest := p.records[0]
			name := fmt.Sprintf("rank %d (pid %d on %s)", widest.group.global(widest.Rank), widest.PID, widest.Host)
			if len(runs) > 1 {
				name = fmt.Sprintf("run %d, %s", len(runs)-i, name)
			}
			t.lastID++
			id := t.lastID
			t.add(event{Name: "process_name", Phase: "M", Process: id, Args: map[string]string{"name": name}})
			for _, record := range p.records {
				t.addRecord(id, record)
			}
		}
	}
	fmt.Fprint(t.out, "\n]}\n")
	return t.out.Flush()
}

func (t *timeline) add(e event) {
	line, _ := json.Marshal(e) // strings and numbers cannot fail
	fmt.Fprintf(t.out, "%s\n%s", t.separator, line)
	t.separator = ","
}

func microseconds(ns int64) json.Number {
	ns = max(ns, 0)
	return json.Number(fmt.Sprintf("%d.%03d", ns/1000, ns%1000))
}

func (t *timeline) addTrack(process int, name string) int {
	t.lastID++
	t.add(event{Name: "thread_name", Phase: "M", Process: process, Track: t.lastID, Args: map[string]string{"name": name}})
	return t.lastID
}

// A track has slices that do not overlap. Perfetto drops those that overlap in part.
type track struct {
	track  int
	freeNs int64
}

// addRecord gives collectives the group's track, and whatever overlaps them or is a message further ones.
func (t *timeline) addRecord(process int, r *record) {
	tracks := []track{{t.addTrack(process, r.group.String()), math.MinInt64}}
	if r.Failure != nil {
		t.add(event{Name: r.Failure.Class, Phase: "i", Process: process, Track: tracks[0].track,
			Time: microseconds(r.failedNs() - t.originNs), Args: r.Failure})
	}
	var calls []call
	for i := len(r.Operations) - 1; i >= 0; i-- {
		calls = append(calls, call{&r.Operations[i], r})
	}
	slices.SortStableFunc(calls, func(a, b call) int { return cmp.Compare(a.StartedNs, b.StartedNs) })
	for _, c := range calls {
		i := 0
		if c.Seq == 0 {
			i = 1
		}
		for i < len(tracks) && tracks[i].freeNs > c.StartedNs {
			i++
		}
		if i == len(tracks) {
			tracks = append(tracks, track{track: t.addTrack(process, fmt.Sprintf("%v, track %d", r.group, i))})
		}
		tracks[i].freeNs = c.EndedNs
		name := c.Name
		if c.State != Done {
			name += " (" + string(c.State) + ")"
		}
		t.add(event{Name: name, Phase: "X", Process: process, Track: tracks[i].track,
			Time: microseconds(c.StartedNs - t.originNs), Duration: microseconds(c.duration()), Args: c.arguments()})
	}
}

func (c call) arguments() any {
	return struct {
		Rank      int    `json:"group_rank"`
		Seq       uint64 `json:"seq,omitempty"`
		DType     string `json:"dtype,omitempty"`
		Reduce    string `json:"reduce,omitempty"`
		Inputs    int    `json:"inputs"`
		Outputs   int    `json:"outputs"`
		Peer      *int   `json:"peer,omitempty"`
		Tag       int    `json:"tag,omitempty"`
		WaitedFor *int   `json:"waited_for,omitempty"`
		QueuedNs  int64  `json:"queued_ns,omitempty"`
	}{c.by.Rank, c.Seq, c.DType, c.Reduce, c.Inputs, c.Outputs, c.Peer, c.Tag, c.WaitedFor, c.StartedNs - c.IssuedNs}
}
