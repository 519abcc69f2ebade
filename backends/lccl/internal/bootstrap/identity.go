package bootstrap

import (
	"crypto/sha256"
	"fmt"
	"os"
	"sync"

	"lccl/backends/lccl/internal/settings"
)

// An identity is what the ranks first tell each other.
type identity struct {
	// Machine is the same for ranks that share a kernel and its loopback interface.
	Machine string
	// Host is the same for ranks that are to try to share memory.
	Host      string
	Transport string
	TLS       bool
	// Failure, if set, is why the rank cannot go on.
	Failure string `json:",omitempty"`
}

var bootID = sync.OnceValue(func() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return id
})

func identityOf(s settings.Settings) identity {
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
	return identity{Machine: machine, Host: digest(machine, s.HostID), Transport: s.Transport, TLS: s.TLS}
}
