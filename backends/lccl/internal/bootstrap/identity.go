package bootstrap

import (
	"crypto/sha256"
	"fmt"
	"os"
	"sync"

	"lccl/backends"
	"lccl/backends/lccl/internal/auth"
	"lccl/backends/lccl/internal/settings"
)

// An identity is what the ranks first tell each other.
type identity struct {
	// Version is that of what ranks say to each other once they have met.
	Version int
	// Machine is the same for ranks that share a kernel and its loopback interface.
	Machine string
	// Host is the same for ranks that are to try to share memory.
	Host      string
	Transport string
	TLS       bool
	// Marker is the name of the rank's [marker].
	Marker string
	// Failure, if set, is why the rank cannot go on.
	Failure string `json:",omitempty"`
}

var bootID = sync.OnceValue(func() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return id
})

func identityOf(s settings.Settings, invalid error) identity {
	// Without /proc the name has to do. If it misleads, the hand-over of memory fails, and TCP is used.
	boot := bootID()
	network, _ := os.Readlink("/proc/self/ns/net")
	name := ""
	if len(boot) == 0 {
		name, _ = os.Hostname()
	}
	digest := func(parts ...string) string {
		return fmt.Sprintf("%.12x", sha256.Sum256(fmt.Appendf(nil, "%q", parts)))
	}
	machine := digest(string(boot), network, name)
	own := identity{Version: auth.Version, Machine: machine, Host: digest(machine, s.HostID), Transport: s.Transport, TLS: s.TLS}
	if invalid != nil {
		own.Failure = fmt.Sprintf("%.300s", invalid)
	}
	return own
}

func checkAlike(identities []identity) error {
	for rank, other := range identities {
		if other.Version != auth.Version {
			return backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d runs another release of lccl, whose protocol is %d, not %d: install the same on every host",
				rank, other.Version, auth.Version)
		}
		if other.Failure != "" {
			return backends.Faultf(backends.ErrPeerLost, []int{rank}, "rank %d cannot start: %s", rank, other.Failure)
		}
	}
	first := identities[0]
	for rank, other := range identities {
		if other.Transport != first.Transport || other.TLS != first.TLS {
			return backends.Faultf(backends.ErrMismatch, []int{rank},
				"rank %d has LCCL_TRANSPORT=%s and LCCL_TLS=%t, but rank 0 has %s and %t",
				rank, other.Transport, other.TLS, first.Transport, first.TLS)
		}
	}
	return nil
}
