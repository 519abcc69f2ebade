package settings

import (
	"cmp"
	"log/slog"
	"os"
	"slices"
	"time"

	"lccl/backends"
	"lccl/internal/setting"
)

// Settings are the LCCL_* variables. One that is empty is unset.
type Settings struct {
	Transport  string        // LCCL_TRANSPORT: auto, shm, tcp, ofi or shm+ofi
	Interfaces string        // LCCL_SOCKET_IFNAME
	Ports      Ports         // LCCL_PORTS
	HostID     string        // LCCL_HOST_ID
	Passphrase string        // LCCL_SECRET
	TLS        string        // LCCL_TLS: auto, 0 or 1
	Debug      bool          // LCCL_DEBUG
	Silence    time.Duration // LCCL_HEARTBEAT_TIMEOUT
	SilenceSet bool          // Silence is the user's, not the default
	Helpers    int           // LCCL_HELPER_THREADS

	// These are GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, which are only preferences, and never invalid.
	GlooInterfaces, NCCLInterfaces string
}

// MaxHelpers is the most that LCCL_HELPER_THREADS may be.
const MaxHelpers = 7

const usualSilence = 120 * time.Second

// Read reads the settings through getenv, or if that is nil from the environment.
func Read(getenv func(string) string) (Settings, error) {
	if getenv == nil {
		getenv = os.Getenv
	}
	s := Settings{
		Interfaces: setting.Text(getenv, "LCCL_SOCKET_IFNAME"),
		HostID:     setting.Text(getenv, "LCCL_HOST_ID"),
		Passphrase: setting.Text(getenv, "LCCL_SECRET"),

		GlooInterfaces: getenv("GLOO_SOCKET_IFNAME"), NCCLInterfaces: getenv("NCCL_SOCKET_IFNAME"),
	}
	var problems [8]error
	s.Transport, problems[0] = setting.Choice(getenv, "LCCL_TRANSPORT", "auto", "shm", "tcp", "ofi", "shm+ofi")
	s.TLS, problems[1] = readTLS(getenv)
	s.Debug, problems[2] = setting.Debug(getenv)
	s.Helpers, problems[3] = setting.Number(getenv, "LCCL_HELPER_THREADS", "a number", 3, 0, MaxHelpers)
	// The kernel's heartbeats are whole seconds apart, and one must be allowed to go missing.
	s.Silence, problems[4] = setting.Duration(getenv, "LCCL_HEARTBEAT_TIMEOUT", 2*time.Second, 24*time.Hour)
	s.Silence, s.SilenceSet = cmp.Or(s.Silence, usualSilence), s.Silence != 0
	s.Ports, problems[5] = ParsePorts(getenv("LCCL_PORTS"))
	if s.Interfaces != "" && ParseInterfaces(s.Interfaces) == nil {
		problems[6] = backends.Faultf(backends.ErrInvalid, nil, "LCCL_SOCKET_IFNAME is %q, which names no interface", s.Interfaces)
	}
	problems[7] = s.CheckEncryption()
	return s, cmp.Or(problems[:]...)
}

// CheckEncryption returns an error if s asks for encryption that its transport cannot give.
func (s Settings) CheckEncryption() error {
	if s.UsesFabric() && s.TLS == "1" {
		return backends.Faultf(backends.ErrInvalid, nil,
			"LCCL_TLS is 1, but LCCL_TRANSPORT is %s, and libfabric does not encrypt: unset one of them", s.Transport)
	}
	return nil
}

// ConnectsLike reports whether ranks that old has connected would be connected alike with s.
func (s Settings) ConnectsLike(old Settings, onOneHost bool) bool {
	return s.Transport == old.Transport && s.HostID == old.HostID && s.Passphrase == old.Passphrase && (onOneHost ||
		s.TLS == old.TLS && s.Interfaces == old.Interfaces && slices.Equal(s.Ports, old.Ports) &&
			s.GlooInterfaces == old.GlooInterfaces && s.NCCLInterfaces == old.NCCLInterfaces)
}

// UsesFabric reports whether data crosses hosts through libfabric.
func (s Settings) UsesFabric() bool { return s.Transport == "ofi" || s.Transport == "shm+ofi" }

// SharesMemory reports whether the ranks of one host may share memory.
func (s Settings) SharesMemory() bool { return s.Transport != "tcp" && s.Transport != "ofi" }

func readTLS(getenv func(string) string) (string, error) {
	if word := setting.Word(getenv, "LCCL_TLS"); word == "" || word == "auto" {
		return "auto", nil
	}
	on, err := setting.Flag(getenv, "LCCL_TLS")
	if on {
		return "1", nil
	}
	return "0", err
}

// Log writes a line to stderr if LCCL_DEBUG is set.
func (s Settings) Log(message string, attributes ...any) {
	if s.Debug {
		slog.Info("lccl: "+message, attributes...)
	}
}
