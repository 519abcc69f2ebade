package devwindow

import (
	"testing"
	"time"
)

// Hurry lets the device give up as soon as an operation's timeout has passed, until the test ends.
func Hurry(t *testing.T) {
	usual := grace
	grace = time.Nanosecond
	t.Cleanup(func() { grace = usual })
}
