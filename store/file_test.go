package store

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"lccl/internal/subprocess"
	"lccl/internal/unavailable"
)

func readFile(t testing.TB, path string) []byte {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

func fileWith(t testing.TB, data []byte) string {
	path := filepath.Join(t.TempDir(), "store")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func golden(t testing.TB) []byte { return readFile(t, "testdata/format1.store") }

func TestFileOfFormat1(t *testing.T) {
	path := fileWith(t, golden(t))
	s := mustOpen(t, "file://"+path, 0)
	requireValue(t, s, "greeting", "hello")
	requireValue(t, s, "empty", "")
	requireValue(t, s, "\x00\xff", "\x01\x02")
	requireAbsent(t, s, "deleted")
	requireAbsent(t, s, "torn")
	sum, err := s.Add(t.Context(), "count", 1)
	require.NoError(t, err)
	assert.EqualValues(t, 42, sum)
	assert.NotContains(t, string(readFile(t, path)), "torn")
}

func TestFileRefusalsLeaveItUntouched(t *testing.T) {
	changed := func(offset int, to byte) []byte {
		data := golden(t)
		data[offset] = to
		return data
	}
	for _, c := range []struct {
		data []byte
		want string
	}{
		{[]byte("\n"), "not an lccl store"},
		{bytes.Repeat([]byte("someone's notes\n"), 20), "not an lccl store"},
		{changed(8, 2), "has format 2"},
		{changed(36, 48), "damaged"},   // the log's end
		{changed(63, 0xff), "damaged"}, // a value's size
		{changed(66, 'X'), "damaged"},  // a key
		{golden(t)[:20], "damaged"},
		{golden(t)[:100], "damaged"},
	} {
		path := fileWith(t, c.data)
		_, err := Open(t.Context(), "file://"+path, 0)
		assert.ErrorContains(t, err, c.want)
		assert.ErrorContains(t, err, path)
		assert.Equal(t, c.data, readFile(t, path))
	}
}

func TestFilePaths(t *testing.T) {
	dir := t.TempDir()
	mustSet(t, mustOpen(t, "file://"+dir+"/my run 100%25", 0), "key", "value")
	assert.FileExists(t, dir+"/my run 100%")

	require.NoError(t, unix.Mkfifo(dir+"/pipe", 0o600))
	for path, want := range map[string]string{
		dir: "is a directory", dir + "/no/store": "no such file", dir + "/pipe": "not a regular file",
	} {
		_, err := Open(t.Context(), "file://"+path, 0)
		assert.ErrorContains(t, err, want)
	}
}

func TestFileRemovedOrReplacedInUse(t *testing.T) {
	path := fileWith(t, nil)
	s := mustOpen(t, "file://"+path, 0)
	require.NoError(t, os.Remove(path))
	assert.ErrorIs(t, s.Set(t.Context(), "key", nil), os.ErrNotExist)
	mustOpen(t, "file://"+path, 1)
	assert.ErrorContains(t, s.Wait(within(t, patience), "key"), "replaced")
}

func TestFileLockOfAFrozenWriterDoesNotOutlastTheDeadline(t *testing.T) {
	path := fileWith(t, nil)
	s := mustOpen(t, "file://"+path, 0)
	holder, err := os.Open(path)
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(holder.Fd()), unix.LOCK_EX))
	err = s.Set(within(t, 200*time.Millisecond), "key", nil)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, holder.Close())
	requireAbsent(t, s, "key")
}

func TestFileStaysSmall(t *testing.T) {
	path := fileWith(t, golden(t)) // whose keys are years old
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	var log fileLog
	require.NoError(t, log.catchUp(file))
	stale := record{"lccl-meeting/stale", entry{exists: true}, time.Now().AddDate(0, 0, -8).Unix()}
	require.NoError(t, log.commit(file, log.header.generation, log.header.start, log.header.end, stale.appendTo(nil)))
	require.NoError(t, file.Close())
	reader := mustOpen(t, "file://"+path, 0)
	requireValue(t, reader, stale.key, "")
	mustSet(t, reader, "lccl-meeting/recent", "kept")
	for run := range 100 {
		value := strings.Repeat(strconv.Itoa(run%10), 40<<10)
		mustSet(t, mustOpen(t, "file://"+path, 0), "key", value)
		if run%7 == 0 {
			requireValue(t, reader, "key", value)
		}
		require.Less(t, len(readFile(t, path)), 400<<10)
	}
	requireValue(t, reader, "lccl-meeting/recent", "kept")
	requireValue(t, reader, "greeting", "hello")
	requireAbsent(t, reader, stale.key)
}

// A dyingFile is a real file whose writer stops for good after some writes, half-way through the last if it is data.
type dyingFile struct {
	*os.File
	writes int
}

var errDied = errors.New("died")

func (f *dyingFile) WriteAt(data []byte, offset int64) (int, error) {
	if f.writes--; f.writes >= 0 {
		return f.File.WriteAt(data, offset)
	}
	if offset > 0 {
		_, _ = f.File.WriteAt(data[:len(data)/2], offset)
	}
	return 0, errDied
}

func TestFileWriterDiesAtEachStepOfACompaction(t *testing.T) {
	for writes := 0; ; writes++ {
		path := fileWith(t, nil)
		survivor := mustOpen(t, "file://"+path, 0)
		mustSet(t, survivor, "kept", "value")
		large := strings.Repeat("x", 60<<10)
		for range 5 {
			mustSet(t, survivor, "large", large)
		}

		file, err := os.OpenFile(path, os.O_RDWR, 0)
		require.NoError(t, err)
		var log fileLog
		require.NoError(t, log.catchUp(file))
		died := log.append(&dyingFile{file, writes}, "new", entry{[]byte("value"), true})
		require.NoError(t, file.Close())

		for _, s := range []Store{survivor, mustOpen(t, "file://"+path, 0)} {
			requireValue(t, s, "kept", "value")
			requireValue(t, s, "large", large)
			exists, err := s.Check(t.Context(), "new")
			require.NoError(t, err)
			require.Equal(t, died == nil, exists)
		}
		mustSet(t, survivor, "later", "value")
		requireValue(t, mustOpen(t, "file://"+path, 0), "later", "value")
		if died == nil {
			require.Equal(t, 6, writes, "two commits of the compaction, and the record's")
			return
		}
	}
}

// fileAdder counts up until it is killed, prints each sum, and keeps the log compacting.
func fileAdder(ctx context.Context, args []string) error {
	s, err := Open(ctx, args[0], 0)
	for err == nil {
		var sum int64
		if sum, err = s.Add(ctx, "count", 1); err == nil {
			fmt.Println(sum)
			err = s.Set(ctx, "ballast", bytes.Repeat([]byte{byte(sum)}, 50<<10))
		}
	}
	return err
}

func TestFileSurvivesKilledProcesses(t *testing.T) {
	unavailable.SkipIfQuick(t)
	const rounds, processes = 8, 3
	url := "file://" + t.TempDir() + "/store"
	random := rand.New(rand.NewPCG(3, 4))
	sums := map[string]bool{}
	for round := 1; round <= rounds; round++ {
		output, input, err := os.Pipe()
		require.NoError(t, err)
		var kills []func()
		for range processes {
			cmd := subprocess.Self("file-adder", url)
			cmd.Stdout, cmd.Stderr = input, input
			kills = append(kills, startProcess(t, cmd))
		}
		require.NoError(t, input.Close())
		lines := bufio.NewReader(output)
		_, err = lines.Peek(100)
		require.NoError(t, err)
		for _, kill := range kills {
			time.Sleep(time.Duration(random.IntN(20_000)) * time.Microsecond)
			kill()
		}
		printed, err := io.ReadAll(lines)
		require.NoError(t, errors.Join(err, output.Close()))
		for sum := range strings.Lines(string(printed)) {
			require.Regexp(t, `^\d+\n$`, sum)
			require.False(t, sums[sum], "the sum %s was returned twice", sum)
			sums[sum] = true
		}

		s := mustOpen(t, url, 0)
		total, err := s.Add(t.Context(), "count", 0)
		require.NoError(t, err)
		require.GreaterOrEqual(t, int(total), len(sums))
		require.LessOrEqual(t, int(total), len(sums)+round*processes, "a victim has at most one unprinted sum")
		ballast, err := s.Get(within(t, patience), "ballast")
		require.NoError(t, err)
		require.Equal(t, 50<<10, bytes.Count(ballast, ballast[:1]))
	}
}

func FuzzFileHeader(f *testing.F) {
	f.Add(golden(f))
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, err := readFileHeader(bytes.NewReader(data)); err == nil {
			require.True(t, 48 <= h.start && h.start <= h.end)
			require.True(t, bytes.HasPrefix(data, h.encode()))
		}
	})
}

func FuzzFileRecord(f *testing.F) {
	f.Add(golden(f)[fileHeaderSize:])
	f.Fuzz(func(t *testing.T, data []byte) {
		r, size, err := readRecord(bytes.NewReader(data))
		if err != nil {
			require.ErrorIs(t, err, errDamagedFile)
			return
		}
		require.Equal(t, data[:size], r.appendTo(nil))
	})
}
