package trace

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheTimelineIsAlignedAndHasNoOverlaps(t *testing.T) {
	j, world := newJob(2)
	j.skew = []time.Duration{0, time.Hour}
	j.now[1] += 4 * ms
	world.run(allReduce(8))
	for tag := range 3 {
		world.begin(message("recv", 1, tag), 0)
		j.pass(ms)
	}
	j.group("other", 0, 1).run(barrier)
	path := filepath.Join(t.TempDir(), "timeline.json")
	require.NoError(t, Export(j.write(t, t.TempDir()), path))

	data, err := os.ReadFile(path)
	require.NoError(t, err)
	var file struct {
		Metadata    map[string]any
		TraceEvents []struct {
			Name, Ph string
			Pid, Tid int
			Ts, Dur  float64
			Args     struct{ Name string }
		}
	}
	require.NoError(t, json.Unmarshal(data, &file))
	assert.EqualValues(t, 1, file.Metadata["lccl_timeline_format"])
	names, got := map[[2]int]string{}, map[string][]any{}
	for _, e := range file.TraceEvents {
		if e.Ph == "M" {
			names[[2]int{e.Pid, e.Tid}] = e.Args.Name
			continue
		}
		track := names[[2]int{e.Pid, 0}] + " " + names[[2]int{e.Pid, e.Tid}]
		got[track] = append(got[track], e.Name, int(e.Ts), int(e.Ts+e.Dur))
	}
	assert.Equal(t, map[string][]any{
		`rank 0 (pid 100 on node0) group "world"`:          {"all_reduce", 0, 5000},
		`rank 1 (pid 101 on node1) group "world"`:          {"all_reduce", 4000, 5000},
		`rank 0 (pid 100 on node0) group "world", track 1`: {"recv (running)", 5000, 9000},
		`rank 0 (pid 100 on node0) group "world", track 2`: {"recv (running)", 6000, 9000},
		`rank 0 (pid 100 on node0) group "world", track 3`: {"recv (running)", 7000, 9000},
		`rank 0 (pid 100 on node0) group "other"`:          {"barrier", 8000, 9000},
		`rank 1 (pid 101 on node1) group "other"`:          {"barrier", 8000, 9000},
	}, got)
}

func TestExportWritesThroughALink(t *testing.T) {
	directory := t.TempDir()
	require.NoError(t, os.Symlink("target", directory+"/link"))
	require.NoError(t, Export("testdata/format1", directory+"/link"))
	assert.FileExists(t, directory+"/target")
	assert.ErrorContains(t, Export("testdata/format1", directory+"/no/file"), "/no/file: no such file")
}
