package subprocess

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// The test binary can be started in two ways: to run a function that its TestMain
// has given to Main, or to run the calling test again, which then looks at Role.

const (
	mainFlag     = "-subprocess="
	roleVariable = "SUBPROCESS_ROLE"
)

// executable is found before any test can change the working directory. It is the name by which this
// process was started, since under an emulator that is a launcher, and the binary itself cannot be run.
var executable = func() string {
	found, _ := exec.LookPath(os.Args[0])
	absolute, _ := filepath.Abs(found) // if either fails, so does the start of a command
	return absolute
}()

// Mains are what a test binary can do in the place of its tests, by name.
type Mains map[string]func(args []string) error

// Main comes first in TestMain. In a process from [Self], it runs the function named, and exits.
func Main(mains Mains) {
	if len(os.Args) < 2 || !strings.HasPrefix(os.Args[1], mainFlag) {
		return
	}
	if err := mains[strings.TrimPrefix(os.Args[1], mainFlag)](os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Self returns the [Command] that runs one of the test binary's [Mains].
func Self(name string, args ...string) *exec.Cmd {
	return Command(executable, append([]string{mainFlag + name}, args...)...)
}

// Role returns the role that [Rerun] gave this process, or "" in the parent.
func Role() string { return os.Getenv(roleVariable) }

// Rerun starts t in a new process, which has files from descriptor 3 on.
func Rerun(t testing.TB, role string, env []string, files ...*os.File) (*Process, error) {
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := Command(executable, "-test.v", "-test.run="+pattern)
	cmd.Env, cmd.ExtraFiles = append(append(cmd.Env, roleVariable+"="+role), env...), files
	return Start(cmd)
}

// Alone runs the calling test in a new process instead, and returns true only there.
// That is for what a library reads only once, such as the variables in env.
func Alone(t *testing.T, env ...string) bool {
	t.Helper()
	if Role() != "" {
		return true
	}
	child, err := Rerun(t, "alone", env)
	if err != nil {
		t.Fatal(err)
	}
	switch output, err := child.Wait(5 * time.Minute); {
	case err == nil && strings.Contains(output, "--- SKIP"):
		t.Skip(output)
	case err != nil || !strings.Contains(output, "--- PASS"):
		t.Fatalf("%v\n%s", err, output)
	}
	return false
}
