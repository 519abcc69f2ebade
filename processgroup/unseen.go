package processgroup

import (
	"cmp"
	"errors"

	"lccl/backends"
)

// unseen keeps the failures of operations until the program has learnt of them,
// so that [Group.Close] can report the rest. The group's mu guards it.
type unseen struct {
	// final is the first operation's error that came of the group's failure. The program
	// has learnt of all those once it has been told of that failure in any way.
	final error
	told  bool
	// lost counts the operations that failed in that way.
	lost int
	// harmless has the errors that left the group usable.
	harmless map[*task]error
}

// root returns the group that the program knows, of which g may be the part that serves a GPU.
func (g *Group) root() *Group {
	if g.device != nil {
		return g.device.parent
	}
	return g
}

// noteFailure is called before t's Work has err.
func (t *task) noteFailure(err error) {
	if t.isWait && (t.harmless || errors.Is(err, backends.ErrClosed)) && !errors.Is(err, errConflict) {
		return // nothing had matched it, so nothing is lost
	}
	seen, _ := t.state()
	g := t.group.root()
	g.mu.Lock()
	defer g.mu.Unlock()
	switch u, seen := &g.unseen, seen || t.reported; {
	case !t.harmless:
		if u.lost++; u.final == nil {
			u.final = err
		}
		t.lost, u.told = true, u.told || seen
	case !seen:
		if u.harmless == nil {
			u.harmless = map[*task]error{}
		}
		u.harmless[t] = err
	}
}

// Reported implements [work.Runner].
func (t *task) Reported() {
	g := t.group.root()
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.unseen.harmless, t)
	t.reported, g.unseen.told = true, g.unseen.told || t.lost
}

// told notes that the program is being given err, which is the group's failure, and returns it.
func (g *Group) told(err error) error {
	root := g.root()
	root.mu.Lock()
	defer root.mu.Unlock()
	root.unseen.note(err)
	return err
}

// note is told for a caller that holds mu. That the group is closed says nothing of what it has lost.
func (u *unseen) note(err error) { u.told = u.told || !errors.Is(err, backends.ErrClosed) }

// first returns one of the failures, and how many operations have failed.
func (u *unseen) first() (count int, err error) {
	for _, err = range u.harmless {
		break
	}
	return u.lost + len(u.harmless), cmp.Or(u.final, err)
}
