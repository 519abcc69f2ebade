package ranks

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
)

func TestList(t *testing.T) {
	const eight = "rank 0, rank 1, rank 2, rank 3, rank 4, rank 5, rank 6, rank 7"
	assert.Equal(t, "no rank", List(nil))
	assert.Equal(t, "rank 2", List([]int{2}))
	assert.Equal(t, "rank 1, rank 3", List([]int{1, 3}))
	assert.Equal(t, eight, List([]int{0, 1, 2, 3, 4, 5, 6, 7}))
	assert.Equal(t, eight+" and 2 more", List([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}))
}

func TestLossAmong(t *testing.T) {
	died := backends.Faultf(backends.ErrDied, []int{2, 5}, "it exited")
	want := backends.Faultf(backends.ErrDied, []int{1}, "rank 1, which is rank 5 of group g, is lost there: it exited")
	assert.Equal(t, want, LossAmong([]int{7, 5}, died, "group g"))
	assert.NoError(t, LossAmong([]int{0, 1}, died, "group g"))
	assert.NoError(t, LossAmong([]int{7, 5}, backends.Faultf(backends.ErrTimeout, []int{5}, "it is late"), "group g"))
	assert.NoError(t, LossAmong([]int{7, 5}, nil, "group g"))
}
