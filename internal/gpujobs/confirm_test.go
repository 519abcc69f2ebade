//go:build cgo

package gpujobs

import (
	"testing"

	pg "lccl/processgroup"
)

// onNCCL runs a program on one host, and on two.
func onNCCL(t *testing.T, program func(*rank)) {
	t.Parallel()
	t.Run("OneHost", func(t *testing.T) { job{backend: "nccl", doubled: true}.run(t, program) })
	t.Run("TwoHosts", func(t *testing.T) { job{backend: "nccl", env: twoHosts, doubled: true}.run(t, program) })
}

// Rank 0's kernel cannot end before rank 1's stream has gone past its receive.
func TestABatchMayAwaitTheAnswerToItsOwnSend(t *testing.T) {
	onNCCL(t, func(r *rank) {
		r.sum(r.group)
		question, answer := r.blank(few), r.blank(few)
		both := func(peer int) pg.Request {
			return pg.Batch(pg.Send(question.Buffer, peer, 0), pg.Recv(answer.Buffer, peer, 0))
		}
		if r.me < 2 { // NCCL's first launch waits for the peer's
			r.NoError(r.do(r.group, both(1-r.me)))
		}
		switch r.me {
		case 0:
			question.write(ramp(0, few))
			r.NoError(r.do(r.group, both(1)))
			r.Equal(ramp(0, few), answer.read())
		case 1:
			r.NoError(r.do(r.group, pg.Batch(pg.Recv(question.Buffer, 0, 0))))
			r.NoError(r.do(r.group, pg.Batch(pg.Send(question.Buffer, 0, 0))))
		}
	})
}

func TestAMessageOutlastsASenderThatHasLeft(t *testing.T) {
	onNCCL(t, func(r *rank) {
		r.sum(r.group)
		lone, batched := r.tensor(ramp(r.me, few)), r.tensor(ramp(r.me, few))
		messages := [][]pg.Request{
			{pg.Recv(lone.Buffer, 1, 0), pg.Batch(pg.Recv(batched.Buffer, 1, 0))},
			{pg.Send(lone.Buffer, 0, 0), pg.Batch(pg.Send(batched.Buffer, 0, 0))},
			nil,
		}[r.me]
		for _, m := range messages { // NCCL's first launch waits for the peer's
			r.NoError(r.do(r.group, m))
		}
		lone.write(ramp(10+r.me, few))
		batched.write(ramp(20+r.me, few))
		release := func() {}
		if r.me == 0 {
			release = r.gpu.Hold(r.stream)
		}
		var works []*pg.Work
		for _, m := range messages {
			works = append(works, r.start(r.group, m))
		}
		if r.me == 1 {
			r.NoError(works[0].Wait(hang))
			r.NoError(works[1].Wait(hang))
			r.NoError(r.group.Close())
		}
		r.meet()
		if release(); r.me == 0 {
			r.NoError(works[0].Wait(hang))
			r.NoError(works[1].Wait(hang))
			r.Equal(ramp(11, few), lone.read())
			r.Equal(ramp(21, few), batched.read())
		}
	})
}
