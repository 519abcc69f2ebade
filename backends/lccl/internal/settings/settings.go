package settings

import (
	"cmp"
	"log/slog"
	"os"
	"strings"
	"time"

	"lccl/internal/setting"
)

// Settings are the LCCL_* variables. One that is empty is unset.
type Settings struct {
	Transport  string        // LCCL_TRANSPORT: auto, shm or tcp
	Interfaces string        // LCCL_SOCKET_IFNAME
	HostID     string        // LCCL_HOST_ID
	Passphrase string        // LCCL_SECRET
	TLS        bool          // LCCL_TLS
	Debug      bool          // LCCL_DEBUG
	Silence    time.Duration // LCCL_HEARTBEAT_TIMEOUT
	Helpers    int           // LCCL_HELPER_THREADS
}

// MaxHelpers is the most that LCCL_HELPER_THREADS may be.
const MaxHelpers = 7

// Read reads the settings through getenv, or if that is nil from the environment.
func Read(getenv func(string) string) (s Settings, err error) {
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
	s = Settings{
		// The kernel's heartbeats are whole seconds apart, and one must be allowed to go missing.
		Silence:    time.Second * time.Duration(number("LCCL_HEARTBEAT_TIMEOUT", "whole seconds", 20, 2, 24*60*60)),
		Helpers:    number("LCCL_HELPER_THREADS", "a number", 3, 0, MaxHelpers),
		Interfaces: strings.TrimSpace(getenv("LCCL_SOCKET_IFNAME")),
		HostID:     getenv("LCCL_HOST_ID"), Passphrase: getenv("LCCL_SECRET"),
		TLS: flag("LCCL_TLS"), Debug: flag("LCCL_DEBUG"),
	}
	var unknown error
	s.Transport, unknown = setting.Choice(getenv, "LCCL_TRANSPORT", "auto", "shm", "tcp")
	return s, cmp.Or(unknown, err)
}

// Log writes a line to stderr if LCCL_DEBUG is set.
func (s Settings) Log(message string, attributes ...any) {
	if s.Debug {
		slog.Info("lccl: "+message, attributes...)
	}
}
