package gpu

import "time"

// A report is what one look at the device has shown of an operation.
type report struct {
	begun, ended bool
	elapsed      time.Duration
	// polled is the engine's error, and err the driver's.
	polled, err error
}

const (
	// lookPatience is how long the watchdog waits for a look before it sees to its other duties.
	lookPatience = 10 * time.Millisecond
	// blockedAfter is how long a look takes that is held up in the driver, and not just by a busy host.
	blockedAfter = 500 * time.Millisecond
)

// look begins a look unless one is under way, and returns its report if that comes soon.
func (e *execution) look() (_ report, ok bool) {
	l := &e.poller
	if l.pending == nil {
		pending, start, end, begun := make(chan report, 1), e.start.hold(), e.end.hold(), e.begun
		release := func() {
			e.comm.marks.release(start)
			e.comm.marks.release(end)
		}
		if !e.comm.inBackground(func() {
			defer release()
			pending <- e.query(start, end, begun)
		}) {
			release()
			return report{}, false
		}
		l.pending, l.asked = pending, time.Now()
	}
	select {
	case s := <-l.pending:
		l.pending = nil
		return s, true
	case <-time.After(lookPatience):
		return report{}, false
	}
}

// query may outlast the execution, so of that it reads only what never changes after the launch.
func (e *execution) query(start, end *mark, begun bool) (s report) {
	s.begun = begun
	s.err = e.comm.useEngine(e.slot, func(engine Engine) (err error) {
		// The event comes first: what is polled after it covers all of the operation.
		if s.ended, err = end.Reached(); err == nil && !s.begun {
			s.begun, err = start.Reached()
		}
		if err == nil {
			_, s.polled = engine.Poll()
		}
		if err == nil && s.ended {
			s.elapsed, err = end.Since(start.Event)
		}
		return err
	})
	return s
}
