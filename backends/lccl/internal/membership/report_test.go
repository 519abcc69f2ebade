package membership

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"lccl/backends"
)

func TestLongReportStillArrives(t *testing.T) {
	var all []int
	for rank := range 4096 {
		all = append(all, rank)
	}
	encoded := encodeReport(backends.Faultf(backends.ErrTimeout, all, "late%s", strings.Repeat("é<\xff", 5000)), 7)
	require.LessOrEqual(t, len(encoded), maxNotice)
	err := decodeReport(encoded, len(all))
	require.ErrorIs(t, err, backends.ErrTimeout)
	require.Regexp(t, `late.*reported by rank 7`, err)
}

func FuzzDecodeReport(f *testing.F) {
	const size = 4
	f.Add(encodeReport(errors.New("by hand"), 1))
	f.Add(encodeReport(backends.Faultf(backends.ErrDied, []int{0, 3}, "died"), 2))
	for _, seed := range []string{``, `null`, `{"Class":-1}`, `{"Class":99}`, `{"Ranks":[4]}`, `{"Ranks":[-1]}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var fault *backends.Fault
		require.ErrorAs(t, decodeReport(encoded, size), &fault)
		require.NotEmpty(t, fault.Error())
		require.NotErrorIs(t, fault, backends.ErrClosed, "a failure must not pass for a departure")
		for _, rank := range fault.Ranks {
			require.True(t, rank >= 0 && rank < size)
		}
	})
}
