// Package bug turns a panic of lccl's own into an error, since the host process must live.
package bug

import (
	"fmt"
	"runtime/debug"
)

// Error returns the error for a recovered value. Called from the deferred function, it has the panic's stack.
func Error(recovered any) error {
	return fmt.Errorf("a bug in lccl: %v\n%s", recovered, debug.Stack())
}

// Guard returns f's error, or the one for its panic.
func Guard(f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = Error(p)
		}
	}()
	return f()
}
