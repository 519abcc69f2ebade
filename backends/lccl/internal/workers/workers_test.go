package workers

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEachStripeRunsOnceInEachDo(t *testing.T) {
	var got, want [4]int // not atomic: the race detector checks that Do orders them
	c := New(func(stripe int) { got[stripe]++ })
	defer c.Close()
	for i := range 5000 {
		stripes := 1 + i%len(got)
		if c.Do(stripes); i%500 == 0 {
			time.Sleep(2 * linger)
		}
		for stripe := range stripes {
			want[stripe]++
		}
		require.Equal(t, want, got)
	}
}

func TestHelpersRunBesideTheCallerAndHandItTheirPanics(t *testing.T) {
	meeting := make(chan int)
	c := New(func(stripe int) {
		select {
		case meeting <- stripe:
		case <-meeting:
		}
		panic("a slip")
	})
	defer c.Close()
	assert.PanicsWithValue(t, "a slip", func() { c.Do(2) })
}

func TestReadingTheMachinesLoad(t *testing.T) {
	for text, want := range map[string]int{
		"250000 100000": 2, "50000 100000": 0, "max 100000": math.MaxInt, "-1 100000": math.MaxInt, " ": math.MaxInt,
	} {
		assert.Equal(t, want, parseQuota(text), text)
	}
	assert.Equal(t, 7, parseBusy("0.52 0.58 0.59 7/1234 5678\n"))
	assert.Equal(t, math.MaxInt32, parseBusy("0.00 0.00 0.00 0/0 0\n"), "a sandbox that does not say")
	assert.Positive(t, Busy())
}

func FuzzLoad(f *testing.F) {
	f.Add("1 0")
	f.Add("0.1 0.1 0.1 -3/4")
	f.Fuzz(func(t *testing.T, text string) {
		assert.GreaterOrEqual(t, parseQuota(text), 0)
		assert.Positive(t, parseBusy(text))
	})
}
