package sim

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/lccl/internal/spin"
	"lccl/backends/lccl/internal/transport"
	"lccl/backends/lccl/internal/transport/transporttest"
)

func TestConformance(t *testing.T) {
	for name, test := range transporttest.Cases {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := New(transporttest.Ranks, Options{Seed: 1, MaxDelay: 20 * time.Millisecond, BytesPerSecond: 1 << 27, Window: 1 << 20})
				w := transporttest.World{Leave: n.Leave, Fail: n.Fail}
				for rank := range transporttest.Ranks {
					w.Endpoints = append(w.Endpoints, n.Endpoint(rank))
				}
				test(t, w)
			})
		})
	}
}

func TestBytesTakeTheirTimeAndOutlastACut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := New(2, Options{BytesPerSecond: 1000, Window: 1 << 20})
		exchange := func() time.Duration {
			began, p := time.Now(), spin.For(time.Hour, false)
			n.Endpoint(0).Send(1, 0, backends.Slice(make([]byte, 2000)), new(transport.Transfer))
			n.Endpoint(1).Recv(0, 0, backends.Slice(make([]byte, 2000)), new(transport.Transfer))
			for rank := range 2 {
				done, err := n.Endpoint(rank).Progress(&p)
				require.NoError(t, err)
				require.True(t, done)
			}
			return time.Since(began)
		}
		assert.Equal(t, 2*time.Second, exchange())
		n.Cut(0, 1, true)
		time.AfterFunc(time.Minute, func() { n.Cut(0, 1, false) })
		assert.Equal(t, time.Minute, exchange())
	})
}
