package lccl

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"lccl/backends/lccl/internal/auth"
	"lccl/internal/setting"
)

// settings are the LCCL_* variables. One that is empty is unset.
type settings struct {
	transport  string        // LCCL_TRANSPORT: auto, shm or tcp
	interfaces string        // LCCL_SOCKET_IFNAME
	hostID     string        // LCCL_HOST_ID
	passphrase string        // LCCL_SECRET
	tls        bool          // LCCL_TLS
	debug      bool          // LCCL_DEBUG
	silence    time.Duration // LCCL_HEARTBEAT_TIMEOUT
	helpers    int           // LCCL_HELPER_THREADS
}

func readSettings(getenv func(string) string) (s settings, err error) {
	if getenv == nil {
		getenv = os.Getenv
	}
	flag := func(name string) bool {
		on, unreadable := setting.Flag(getenv, name)
		err = cmp.Or(unreadable, err)
		return on
	}
	number := func(name, what string, usual, least, most int) int {
		n, unreadable := setting.Number(getenv, name, what, usual, least, most)
		err = cmp.Or(unreadable, err)
		return n
	}
	s = settings{
		// The kernel's heartbeats are whole seconds apart, and one must be allowed to go missing.
		silence:    time.Second * time.Duration(number("LCCL_HEARTBEAT_TIMEOUT", "whole seconds", 20, 2, 24*60*60)),
		helpers:    number("LCCL_HELPER_THREADS", "a number", 3, 0, maxHelpers),
		interfaces: strings.TrimSpace(getenv("LCCL_SOCKET_IFNAME")),
		hostID:     getenv("LCCL_HOST_ID"), passphrase: getenv("LCCL_SECRET"),
		tls: flag("LCCL_TLS"), debug: flag("LCCL_DEBUG"),
	}
	var unknown error
	s.transport, unknown = setting.Choice(getenv, "LCCL_TRANSPORT", "auto", "shm", "tcp")
	return s, cmp.Or(unknown, err)
}

func (s settings) log(message string, attributes ...any) {
	if s.debug {
		slog.Info("lccl: "+message, attributes...)
	}
}

// An identity is what the ranks first tell each other.
type identity struct {
	// Version is that of the protocol.
	Version int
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

func (s settings) identity() identity {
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
	return identity{Version: auth.Version, Machine: machine, Host: digest(machine, s.hostID), Transport: s.transport, TLS: s.tls}
}
