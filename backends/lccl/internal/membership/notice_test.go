package membership

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzReadNotice(f *testing.F) {
	f.Add([]byte{goodbye, 0, 0})
	f.Add([]byte{failure, 2, 0, '{', '}', goodbye})
	f.Add([]byte{failure, 255, 255, 0})
	f.Add(append([]byte{failure, 1, 8}, make([]byte, maxNotice+1)...))
	f.Add([]byte{0, 0, 0})
	f.Fuzz(func(t *testing.T, input []byte) {
		in := bytes.NewReader(input)
		kind, body, err := readNotice(in)
		require.LessOrEqual(t, cap(body), maxNotice)
		size := -1
		if len(input) >= 3 && slices.Contains([]byte{goodbye, failure, superseded, welcome, leftOut}, input[0]) {
			size = int(input[1]) + 256*int(input[2])
		}
		if size < 0 || size > maxNotice || 3+size > len(input) {
			require.Error(t, err)
			return
		}
		require.NoError(t, err)
		require.Equal(t, input[0], kind)
		require.Equal(t, input[3:3+size], body)
		require.Equal(t, len(input)-3-size, in.Len())
	})
}
