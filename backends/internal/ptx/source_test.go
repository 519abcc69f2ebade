package ptx

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"lccl/backends"
)

func TestArgumentsMatchTheKernels(t *testing.T) {
	t.Parallel()
	needSources(t)
	source := "#include <cstddef>\n#include \"cuda/arguments.cuh\"\n"
	wordBreak := regexp.MustCompile(`([a-z])([A-Z])`)
	for _, argument := range []any{
		Fill{}, Latch{}, LatchArgument{}, Check{}, Stamp{}, Checksum{},
		Reduction{}, Copy{}, Commands{}, Signal{}, Wait{}, Tally{}, Span{}, Fingerprint{}, Place{}, Collective{},
	} {
		whole := reflect.TypeOf(argument)
		source += fmt.Sprintf("static_assert(sizeof(%s) == %d);\n", whole.Name(), whole.Size())
		for field := range whole.Fields() {
			source += fmt.Sprintf("static_assert(offsetof(%s, %s) == %d && sizeof(%[1]s::%[2]s) == %[4]d);\n",
				whole.Name(), strings.ToLower(wordBreak.ReplaceAllString(field.Name, "${1}_$2")), field.Offset, field.Type.Size())
		}
	}
	// The tests of results cover the values of the types and the reductions.
	for name, value := range map[string]any{
		"MaxThreads": maxThreads, "MaxRanks": MaxRanks, "MaxChannels": MaxChannels, "BoardSize": BoardSize,
		"Move": Move, "Combine": Combine, "CombineAndShare": CombineAndShare, "Set": backends.Set, "Add": backends.Add,
		"Aborted": Aborted, "TimedOut": TimedOut, "Mismatched": Mismatched, "Failed": Failed, "MaxFills": MaxFills,
	} {
		source += fmt.Sprintf("static_assert(k%s == %du);\n", name, value)
	}
	compile := exec.Command("g++", "-fsyntax-only", "-I.", "-xc++", "-")
	compile.Stdin = strings.NewReader(source)
	execute(t, compile)
}

// sanitized builds the races.cpp under folder, and returns the command that runs it.
func sanitized(t *testing.T, folder string) *exec.Cmd {
	t.Helper()
	program := filepath.Join(t.TempDir(), "races")
	execute(t, exec.Command("g++", "-std=c++20", "-fsanitize=thread", "-fno-strict-aliasing", "-Wall", "-g1", "-o", program,
		filepath.Join(folder, "testdata", "races.cpp")))
	run := exec.Command(program)
	// Older sanitizers cannot start where addresses are very random. A container may forbid the remedy.
	if exec.Command("setarch", "-R", "true").Run() == nil {
		run = exec.Command("setarch", "-R", program)
	}
	run.Env = append(os.Environ(), "TSAN_OPTIONS=halt_on_error=1 atexit_sleep_ms=0")
	return run
}

func TestProtocolsHaveNoRaces(t *testing.T) {
	t.Parallel()
	needSources(t)
	execute(t, sanitized(t, "."))
}

func TestSanitizerSeesARaceWithoutDoubleBuffering(t *testing.T) {
	t.Parallel()
	needSources(t)
	folder := t.TempDir()
	protocol := filepath.Join(folder, "cuda", "collective.cuh")
	err := os.CopyFS(folder, os.DirFS("."))
	sound, readErr := os.ReadFile(protocol)
	broken := strings.Replace(string(sound), "return round % 2;", "return 0;", 1)
	if err := errors.Join(err, readErr, os.WriteFile(protocol, []byte(broken), 0o644)); err != nil {
		t.Fatal(err)
	}
	if output, err := sanitized(t, folder).CombinedOutput(); !strings.Contains(string(output), "ThreadSanitizer: data race") {
		t.Errorf("no race was reported: %v\n%s", err, output)
	}
}
