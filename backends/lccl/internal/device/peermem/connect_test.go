package peermem

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"lccl/backends"
	"lccl/backends/internal/gpu"
	"lccl/internal/cuda"
	"lccl/internal/nvml"
)

func TestSurvey(t *testing.T) {
	between := func(_, other string) (nvml.Link, error) {
		if other == "unknown" {
			return nvml.Link{}, errors.ErrUnsupported
		}
		return nvml.Link{PeerAccess: other != "apart", NVLink: other == "nvlink"}, nil
	}
	for _, tc := range []struct {
		peer     string
		channels int
		want     offer
	}{
		{"nvlink", 0, offer{Channels: 27}},
		{"nvlink", 4, offer{Channels: 4}},
		{"unknown", 0, offer{Channels: 27}},
		{"own", 0, offer{Channels: 13}},
		{"pcie", 0, offer{Channels: 27, PCIe: true}},
		{"apart", 0, offer{Channels: 27, PCIe: true, Objection: "has no peer access to the GPU of rank 1"}},
	} {
		s := &gpu.Setup{
			Device: &cuda.Device{UUID: "own", Processors: 108}, Peers: []gpu.Peer{{UUID: "own"}, {UUID: tc.peer}},
			Config: backends.Config{MaxChannels: tc.channels},
		}
		assert.Equal(t, tc.want, survey(s, &DefaultTuning, between), tc.peer)
	}
}

func TestRanksSettleOnTheLeastThatAnyOffers(t *testing.T) {
	l, err := settle(0, []offer{{Channels: 33}, {Channels: 5, PCIe: true}, {Channels: 27}}, &DefaultTuning)
	require.NoError(t, err)
	assert.Equal(t, []int{5, DefaultTuning.OneStepOverPCIe}, []int{l.channels, l.oneStep})

	_, err = settle(0, []offer{{Channels: 1}, {Objection: "is busy"}}, &DefaultTuning)
	assert.ErrorIs(t, err, backends.ErrUnsupported)
	assert.ErrorContains(t, err, "rank 1 is busy")
}

func TestStagingIsBounded(t *testing.T) {
	for ranks := 1; ranks <= 8; ranks++ {
		for channels := range 40 {
			offers := make([]offer, ranks)
			for r := range offers {
				offers[r].Channels = channels
			}
			l, err := settle(0, offers, &DefaultTuning)
			require.NoError(t, err)
			require.True(t, l.stagingSize() <= 8<<20 && l.slot >= 8<<10 && l.slot%16 == 0 && l.channels >= 1 && l.channels <= 32, "%+v", l)
		}
	}
}
