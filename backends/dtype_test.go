package backends_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
)

// The numbers travel between ranks and are in lccl.h, so they are spelled out here.
func TestDTypes(t *testing.T) {
	const (
		boolean = "SUM PRODUCT MIN MAX BAND BOR BXOR "
		integer = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR "
		float   = "SUM AVG PRODUCT MIN MAX PREMUL_SUM "
		pair    = "SUM AVG PREMUL_SUM "
	)
	type facts struct {
		name string
		size int
		ops  string
	}
	known := map[int]facts{
		1: {"bool", 1, boolean},
		2: {"int8", 1, integer}, 3: {"uint8", 1, integer}, 4: {"int16", 2, integer}, 5: {"uint16", 2, integer},
		6: {"int32", 4, integer}, 7: {"uint32", 4, integer}, 8: {"int64", 8, integer}, 9: {"uint64", 8, integer},
		10: {"float8_e4m3fn", 1, float}, 11: {"float8_e5m2", 1, float}, 12: {"float16", 2, float},
		13: {"bfloat16", 2, float}, 14: {"float32", 4, float}, 15: {"float64", 8, float},
		16: {"complex32", 4, pair}, 17: {"complex64", 8, pair}, 18: {"complex128", 16, pair},
		19: {"float8_e4m3fnuz", 1, ""}, 20: {"float8_e5m2fnuz", 1, ""}, 21: {"float8_e8m0fnu", 1, ""},
		22: {"float4_e2m1fn_x2", 1, ""}, 23: {"bits8", 1, ""}, 24: {"bits16", 2, ""}, 25: {"bits32", 4, ""},
	}
	for value := range 256 {
		dtype := backends.DType(value)
		got := facts{name: dtype.String(), size: dtype.Size()}
		for op := range 256 {
			if dtype.Supports(backends.ReduceOp(op)) {
				got.ops += backends.ReduceOp(op).String() + " "
			}
		}
		want, ok := known[value]
		if !ok {
			want = facts{name: fmt.Sprintf("dtype(%d)", value)}
		}
		assert.Equal(t, want, got)
	}
}

func TestUnknownReduceOpsHaveNames(t *testing.T) {
	assert.Equal(t, "reduce op(0)", backends.ReduceOp(0).String())
	assert.Equal(t, "reduce op(10)", backends.ReduceOp(10).String())
}

func TestKinds(t *testing.T) {
	for value, name := range []string{
		"operation(0)", "barrier", "broadcast", "all_reduce", "reduce", "all_gather", "gather", "scatter",
		"reduce_scatter", "all_to_all", "sparse_all_reduce", "send", "recv", "operation(13)",
		"batch", "put", "get", "signal", "wait_signal", "fence", "quiet", "operation(21)",
	} {
		kind := backends.Kind(value)
		assert.Equal(t, name, kind.String())
		assert.Equal(t, value >= 1 && value <= 10, kind.IsCollective(), name)
	}
}

func TestFault(t *testing.T) {
	err := fmt.Errorf("group dp: %w", backends.Faultf(backends.ErrPeerLost, []int{2}, "rank %d died", 2))
	assert.EqualError(t, err, "group dp: peer lost: rank 2 died")
	assert.ErrorIs(t, err, backends.ErrPeerLost)
	assert.NotErrorIs(t, err, backends.ErrTimeout)
	var fault *backends.Fault
	require.ErrorAs(t, err, &fault)
	assert.Equal(t, []int{2}, fault.Ranks)
	assert.ErrorIs(t, backends.Faultf(backends.ErrUnsupported, nil, "no"), errors.ErrUnsupported)
}
