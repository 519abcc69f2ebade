package trace

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func golden(t testing.TB) []byte {
	data, err := os.ReadFile("testdata/format1/lccl-0123456789abcdef-rank1.json")
	require.NoError(t, err)
	return data
}

// Files of this format are on users' disks: never change the one in testdata.
func TestFormat1(t *testing.T) {
	d, whole, err := parse(golden(t))
	require.NoError(t, err)
	assert.True(t, whole)
	const second, start = 1e9, 1767323045e9
	assert.Equal(t, Dump{
		Format: 1, GroupID: "5d41402abc4b2a76", Group: "dp", Rank: 1, Size: 2, Host: "node7", PID: 4242,
		WrittenNs: start + 62*second, Issued: 3, GlobalRanks: []int{4, 5},
		Failure: &Failure{"timed out", []int{0}, "all_reduce reached its timeout of 1m0s waiting for rank 0"},
		Operations: []Operation{
			{Name: "barrier", State: Queued, IssuedNs: start + 3*second},
			{
				Seq: 2, Name: "all_reduce", DType: "float32", Reduce: "SUM", Inputs: 8, Outputs: 8, State: Failed,
				IssuedNs: start + 2*second, StartedNs: start + 2*second, EndedNs: start + 62*second, WaitedFor: new(0),
			},
			{Name: "recv", DType: "int64", Outputs: 3, Peer: new(-1), Tag: 7, State: Running, IssuedNs: start + second, StartedNs: start + second},
			{
				Seq: 1, Name: "broadcast", DType: "uint8", Inputs: 5, Outputs: 5, Peer: new(0), State: Done,
				IssuedNs: start, StartedNs: start + 1, EndedNs: start + 500,
			},
		},
	}, d)
	assert.Contains(t, explained(t, "testdata/format1"), `Rank 0 (global rank 4) did not come to all_reduce #2 in group "dp".`)
}

func TestACutKeepsEveryWholeOperation(t *testing.T) {
	data := bytes.TrimSpace(golden(t))
	full, _, _ := parse(data)
	header := bytes.Index(data, []byte(`"operations"`)) + len(`"operations"`)
	for n := 1; n < len(data); n++ {
		for _, padding := range []string{"", "\x00\x00"} {
			d, whole, err := parse(append(data[:n:n], padding...))
			if n < header {
				require.ErrorContains(t, err, "cut short", "at %d", n)
				continue
			}
			require.NoError(t, err, "at %d", n)
			require.False(t, whole)
			kept := bytes.Count(data[header:n], []byte("}"))
			require.Equal(t, full.Operations[:kept], append([]Operation{}, d.Operations...))
			require.Equal(t, full.Failure, d.Failure)
		}
	}
}

func TestADumpSurvivesEditorsAndJQ(t *testing.T) {
	want, _, _ := parse(golden(t))
	var fields map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(golden(t), &fields))
	fields["added_later"] = json.RawMessage(`{"a":[1]}`)
	sorted, err := json.MarshalIndent(fields, "", "\t")
	require.NoError(t, err)
	for _, data := range [][]byte{sorted, append([]byte("\uFEFF"), bytes.ReplaceAll(golden(t), []byte("\n"), []byte("\r\n"))...)} {
		d, whole, err := parse(data)
		require.NoError(t, err)
		assert.True(t, whole)
		assert.Equal(t, want, d)
	}
}

func TestABadFileIsNamedAndTheRestExplained(t *testing.T) {
	good := string(golden(t))
	with := func(old, replacement string) string { return strings.Replace(good, old, replacement, 1) }
	for content, want := range map[string]string{
		"":                                  "is empty",
		"\x7fELF":                           "is not a dump",
		`[1]`:                               "is not a dump",
		`{"format":2,"operations":{"a":1}}`: "is in format 2, which needs a later lccl",
		with(`"format":1`, `"format":"1"`):  `is damaged: its "format" is not`,
		"// note\n" + good:                  "is not a dump: invalid character '/'",
		good + good:                         "is followed by more text",
		good[:100]:                          "is cut short before",
		with(`"rank":1,`, ""):               `is damaged: it has no "rank"`,
		with(`"rank":1`, `"rank":2`):        "is damaged: rank 2 of 2",
		with(`[4,5]`, `[4]`):                "is damaged: 1 global ranks for 2",
		with(`"ranks":[0]`, `"ranks":[9]`):  "is damaged: its failure blames",
		with(`"peer":-1`, `"peer":2`):       "is cut short or damaged after 2 operations",
	} {
		directory := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(directory, "lccl-0-rank0.json"), []byte(content), 0o600))
		if !strings.Contains(want, "after") {
			_, err := Explain(directory)
			require.ErrorIs(t, err, ErrInput)
			require.ErrorContains(t, err, want)
		}
		require.NoError(t, os.CopyFS(filepath.Join(directory, "host"), os.DirFS("testdata/format1")))
		text, err := Explain(directory)
		require.NoError(t, err)
		assert.Contains(t, text, "lccl-0-rank0.json "+want)
		assert.Contains(t, text, "from 1 dump of 1 group")
	}
}

func TestOtherFilesArePassedOver(t *testing.T) {
	directory := t.TempDir()
	require.NoError(t, os.WriteFile(directory+"/renamed.JSON", golden(t), 0o600))
	want := explained(t, directory)
	require.NoError(t, Export(directory, directory+"/timeline.json"))
	require.NoError(t, os.WriteFile(directory+"/config.json", []byte(`{"format":"yaml"}`), 0o600))
	require.NoError(t, syscall.Mkfifo(directory+"/pipe.json", 0o600))
	require.NoError(t, os.Symlink(".", directory+"/loop"))
	assert.Equal(t, want, explained(t, directory))
}

// FuzzDumps takes several dumps, with a form feed between them.
func FuzzDumps(f *testing.F) {
	f.Add(golden(f))
	for _, story := range stories {
		j, world := newJob(4)
		world.run(barrier)
		story.play(j, world)
		var files [][]byte
		for _, d := range j.dumps() {
			d.Operations = d.Operations[:min(len(d.Operations), 2)]
			data, err := encode(d)
			require.NoError(f, err)
			files = append(files, data)
		}
		f.Add(bytes.Join(files, []byte("\f")))
	}
	f.Fuzz(checkOutputs)
}

// Random bytes seldom make dumps that are valid one by one, yet contradict each other.
func TestDumpsThatMakeNoSenseTogether(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 1))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	moment := func() int64 { return random.Int64N(4) * 2e9 }
	for range 1000 {
		var files [][]byte
		for range 1 + random.IntN(8) {
			d := Dump{
				GroupID: pick("a", "b"), Rank: random.IntN(3), Size: 3, Host: pick("x", "y"), PID: random.IntN(2),
				WrittenNs: moment(), Issued: random.Uint64N(4),
			}
			if class := pick("", "", "timed out", "mismatch", "peer lost", "aborted"); class != "" {
				d.Failure = &Failure{Class: class, Ranks: random.Perm(3)[:random.IntN(3)]}
			}
			for range random.IntN(4) {
				d.Operations = append(d.Operations, Operation{
					Seq: random.Uint64N(3), Name: pick("barrier", "gather", "send", "recv"), Tag: random.IntN(2),
					Peer: new(random.IntN(4) - 1), WaitedFor: new(random.IntN(3)),
					State:    State(pick("queued", "running", "done", "failed")),
					IssuedNs: moment(), StartedNs: moment(), EndedNs: moment(),
				})
			}
			data, err := encode(d)
			require.NoError(t, err)
			files = append(files, data)
		}
		checkOutputs(t, bytes.Join(files, []byte("\f")))
	}
}

func checkOutputs(t *testing.T, files []byte) {
	load := func() *reading {
		r := new(reading)
		for data := range bytes.SplitSeq(files, []byte("\f")) {
			if d, whole, err := parse(data); err == nil {
				r.records = append(r.records, newRecord(d, whole))
			}
		}
		return r
	}
	r := load()
	if r.records == nil {
		return
	}
	require.False(t, strings.ContainsFunc(r.explain(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }))
	var timeline bytes.Buffer
	require.NoError(t, load().export(&timeline))
	require.True(t, json.Valid(timeline.Bytes()))
}
