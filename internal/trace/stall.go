package trace

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// longWait tells a rank that is stuck from one that was dumped in mid-operation.
const longWait = int64(time.Second)

// A stall is an operation that some ranks were in, and could not finish.
type stall struct {
	group   *group
	waiters []call
	// awaited are the ranks that had not done their part, ascending. It is empty if the dumps do not tell.
	awaited []int
	// next has the stalls that awaited ranks were in at the same time.
	next []link
}

// A link is an awaited rank's own wait.
type link struct {
	call
	stall *stall
}

// longest returns the call that lasted longest.
func (s *stall) longest() call {
	return slices.MaxFunc(s.waiters, func(a, b call) int { return cmp.Compare(a.duration(), b.duration()) })
}

// matters is false for an operation that may only have been caught in passing.
func (s *stall) matters() bool {
	// A job that is running may well have a thread wait for a message for hours, while the others work.
	wait := s.longest()
	return s.group.endedBy(timedOut) || wait.duration() >= longWait && (!s.group.live || wait.Seq != 0 || wait.blocks())
}

// findStalls returns the stalls of all the groups, linked.
func findStalls(groups []*group) (stalls []*stall) {
	for _, g := range groups {
		stalls = append(stalls, g.collectiveStall())
		for _, r := range g.records {
			stalls = append(stalls, r.messageStall(), r.unpairedStall())
		}
	}
	stalls = slices.DeleteFunc(stalls, func(s *stall) bool { return s == nil })
	waits := map[*process][]link{}
	for _, s := range stalls {
		for _, c := range s.waiters {
			if c.blocks() {
				waits[c.by.process] = append(waits[c.by.process], link{c, s})
			}
		}
	}
	for _, s := range stalls {
		ours := s.longest()
		for _, rank := range s.awaited {
			if r := s.group.record(rank); r != nil {
				for _, l := range waits[r.process] {
					if l.stall != s && l.StartedNs < ours.EndedNs && ours.StartedNs < l.EndedNs {
						s.next = append(s.next, l)
					}
				}
			}
		}
	}
	return stalls
}

// blocks guesses whether the rank was held up by c, which may be asynchronous: unless it is
// known not to have waited, it was if it finished nothing in the second half of c's time.
func (c call) blocks() bool {
	p := c.by.process
	return !c.Unawaited && len(p.finishedBy(c.EndedNs-1)) == len(p.finishedBy(c.StartedNs+c.duration()/2))
}

// collectiveStall returns the first collective that waited for a known rank, or else the first that is open.
func (g *group) collectiveStall() (first *stall) {
	for _, seq := range g.openNumbers() {
		s := &stall{group: g, waiters: slices.DeleteFunc(g.calls(seq), func(c call) bool { return !c.waited() })}
		if len(s.waiters) == 0 {
			continue
		}
		if s.awaited = s.absent(seq); s.awaited != nil {
			return s
		}
		first = cmp.Or(first, s)
	}
	return first
}

// absent returns the ranks that kept a collective waiting, by the best evidence that there is.
func (s *stall) absent(seq uint64) (ranks []int) {
	g, wait := s.group, s.longest()
	var outdated, named []int
	for _, r := range g.records {
		switch {
		case r.started(seq):
		case r.predates(wait):
			outdated = append(outdated, r.Rank)
		default:
			ranks = append(ranks, r.Rank)
		}
	}
	unheard := func(rank int) bool { return g.record(rank) == nil || !g.record(rank).started(seq) }
	if g.endedBy(timedOut) {
		for _, rank := range g.failed.Failure.Ranks {
			if unheard(rank) {
				ranks = append(ranks, rank)
			}
		}
	}
	for _, c := range s.waiters {
		if c.WaitedFor != nil && unheard(*c.WaitedFor) {
			named = append(named, *c.WaitedFor)
		}
	}
	for _, evidence := range [][]int{ranks, named, outdated, ranksOf(g.silent)} {
		if evidence != nil {
			slices.Sort(evidence)
			return slices.Compact(evidence)
		}
	}
	return nil
}

// started reports whether r's rank had begun that collective in time.
func (r *record) started(seq uint64) bool {
	if o := r.collective(seq); o != nil {
		return !call{o, r}.tooLate()
	}
	if n := len(r.collectives); n > 0 {
		return r.collectives[n-1].Seq >= seq
	}
	return r.Issued >= seq
}

// tooLate reports whether c began when its group had already timed out waiting for its rank.
func (c call) tooLate() bool {
	g := c.by.group
	return g.endedBy(timedOut) && c.StartedNs > g.failedNs && g.blames(c.by.Rank)
}

// waited reports whether c is open, and was not merely refused by a group that had timed out before it.
func (c call) waited() bool {
	const refusal = int64(time.Millisecond) // which tells one from a wait, however the hosts' clocks differ
	g := c.by.group
	refused := g.endedBy(timedOut) && c.StartedNs > g.failedNs && c.State == Failed && c.duration() < refusal
	return c.isOpen() && !c.tooLate() && !refused && (!g.live || !c.Unawaited)
}

// predates reports whether r is too old to say what its rank did about c.
func (r *record) predates(c call) bool { return r.Failure == nil && r.WrittenNs < c.StartedNs }

// messageStall returns the rank's latest open message whose other end was not under way.
func (r *record) messageStall() *stall {
	o := r.latest(func(o *Operation) bool {
		if !o.isMessage() || !(call{o, r}).waited() {
			return false
		}
		peer := r.group.record(*o.Peer)
		return peer == nil || peer.latest(func(theirs *Operation) bool {
			return theirs.isOpen() && theirs.faces(o, r.Rank) && theirs.Tag == o.Tag
		}) == nil
	})
	if o == nil {
		return nil
	}
	s := &stall{group: r.group, waiters: []call{{o, r}}}
	if *o.Peer != anyRank {
		s.awaited = []int{*o.Peer}
	}
	return s
}

// unpairedStall returns the rank's latest open access to a window, or batch of messages.
func (r *record) unpairedStall() *stall {
	o := r.latest(func(o *Operation) bool { return o.isUnpaired() && (call{o, r}).waited() })
	if o == nil {
		return nil
	}
	s := &stall{group: r.group, waiters: []call{{o, r}}}
	if o.WaitedFor != nil {
		s.awaited = []int{*o.WaitedFor}
	} else if o.Name != waitSignal && r.group.endedBy(timedOut) {
		s.awaited = r.group.failed.Failure.Ranks
	}
	return s
}

// faces reports whether, but for its tag, o could be the other end of that rank's message.
func (o *Operation) faces(message *Operation, rank int) bool {
	return o.isMessage() && o.Name != message.Name && (*o.Peer == rank || *o.Peer == anyRank)
}

func (s *stall) finding() finding {
	g, wait := s.group, s.longest()
	f := finding{group: g, atNs: wait.EndedNs, culprits: s.awaited, headline: s.headline()}
	if len(s.awaited) > 0 && !slices.ContainsFunc(s.awaited, func(rank int) bool { return s.waitOf(rank) == nil }) {
		f.weight = consequence
	}
	f.details = append(f.details, s.waiting())
	if wait.isMessage() && len(s.awaited) > 0 {
		f.details = append(f.details, wait.nearMiss()...)
	}
	f.details = append(f.details, s.whereabouts()...)
	return f
}

func (s *stall) headline() string {
	g, wait := s.group, s.longest()
	if wait.isUnpaired() {
		return s.unpairedHeadline()
	}
	if len(s.awaited) == 0 {
		switch {
		case wait.isMessage():
			return fmt.Sprintf("no rank sent what %s was waiting for in %v", g.rank(wait.by.Rank), g)
		case g.missing() != "":
			return fmt.Sprintf("all ranks with a dump started %s, but there is none from %s", wait.place(), g.missing())
		}
		return fmt.Sprintf("every rank started %s, but it did not finish", wait.place())
	}
	who, unknown, queued, late := g.ranks(s.awaited), false, false, true
	for _, rank := range s.awaited {
		r := g.record(rank)
		unknown = unknown || r == nil || r.predates(wait)
		queued = queued || r != nil && r.Issued >= wait.Seq
		late = late && r != nil && r.collective(wait.Seq) != nil
	}
	switch {
	case g.live && g.failed == nil:
		return s.liveHeadline()
	case wait.isMessage() && unknown:
		return fmt.Sprintf("%s never answered a %s of %s in %v", who, wait.Name, g.rank(wait.by.Rank), g)
	case wait.Name == recv:
		return fmt.Sprintf("%s never sent what %s was waiting for in %v", who, g.rank(wait.by.Rank), g)
	case wait.Name == send:
		return fmt.Sprintf("%s never received what %s was sending in %v", who, g.rank(wait.by.Rank), g)
	case unknown:
		return fmt.Sprintf("%s did not come to %s", who, wait.place())
	case late:
		first := g.record(s.awaited[0]).collective(wait.Seq)
		return fmt.Sprintf("%s came to %s too late: %s after the timeout", who, wait.place(), span(first.StartedNs-g.failedNs))
	case queued:
		return fmt.Sprintf("%s never started %s", who, wait.place())
	}
	return fmt.Sprintf("%s never issued %s", who, wait.place())
}

func (s *stall) unpairedHeadline() string {
	g, wait := s.group, s.longest()
	switch waiter := g.rank(wait.by.Rank); {
	case wait.Name == waitSignal && len(s.awaited) == 0:
		return fmt.Sprintf("no rank gave the signal that %s was waiting for in %v", waiter, g)
	case wait.Name == waitSignal:
		return fmt.Sprintf("%s never gave the signal that %s was waiting for in %v", g.ranks(s.awaited), waiter, g)
	case len(s.awaited) == 0:
		return fmt.Sprintf("a %s of %s did not finish in %v", wait.Name, waiter, g)
	default:
		return fmt.Sprintf("%s never answered a %s of %s in %v", g.ranks(s.awaited), wait.Name, waiter, g)
	}
}

// waiting says who waited, and for how long.
func (s *stall) waiting() string {
	wait := s.longest()
	length, what := span(wait.duration()), wait.title()
	if len(s.waiters) > 1 {
		length = "up to " + length
	}
	if wait.isMessage() {
		what += fmt.Sprintf(", of %d %s", max(wait.Inputs, wait.Outputs), wait.DType)
	} else if !wait.isUnpaired() {
		what += wait.operands()
	}
	return fmt.Sprintf("%s waited %s in %s", s.group.ranks(callers(s.waiters)), length, what)
}

// nearMiss describes the peer's latest message for c's rank, if that had another tag.
func (c call) nearMiss() []string {
	peer := c.by.group.record(*c.Peer)
	if peer == nil {
		return nil
	}
	o := peer.latest(func(o *Operation) bool { return o.faces(c.Operation, c.by.Rank) })
	if o == nil || o.Tag == c.Tag {
		return nil
	}
	return []string{fmt.Sprintf("the latest %s of %s that could have matched has tag %d, not %d", o.Name, c.by.group.rank(peer.Rank), o.Tag, c.Tag)}
}

// waitOf returns what an awaited rank was itself waiting in, or nil.
func (s *stall) waitOf(rank int) *link {
	if r := s.group.record(rank); r != nil {
		if i := slices.IndexFunc(s.next, func(l link) bool { return l.by.process == r.process }); i >= 0 {
			return &s.next[i]
		}
	}
	return nil
}

// whereabouts says what the awaited ranks were doing instead. Those that were not waiting themselves are first.
func (s *stall) whereabouts() []string {
	var idle, waiting []int
	for _, rank := range s.awaited {
		if s.waitOf(rank) == nil {
			idle = append(idle, rank)
		} else {
			waiting = append(waiting, rank)
		}
	}
	lines := s.group.lastSigns(idle, s.longest().StartedNs)
	for _, rank := range waiting {
		lines = append(lines, fmt.Sprintf("%s %s itself waiting, in %s", s.group.record(rank).who(), s.group.tense("was", "is"), s.waitOf(rank).place()))
	}
	return few(lines, "ranks")
}

// lastSigns says what each rank did last. A dump without a failure from before sinceNs is called old.
func (g *group) lastSigns(ranks []int, sinceNs int64) (lines []string) {
	var missing []int
	for _, rank := range ranks {
		r := g.record(rank)
		if r == nil {
			if s, ok := g.silenceOf(rank); ok {
				lines = append(lines, g.rank(rank)+" "+s.String())
			} else {
				missing = append(missing, rank)
			}
			continue
		}
		line := r.who() + " has no finished operation on record"
		if done := r.process.finishedBy(r.failedNs()); len(done) > 0 {
			last := done[len(done)-1]
			line = fmt.Sprintf("%s last finished %s, %s %s", r.who(), last.place(), span(r.WrittenNs-last.EndedNs), g.tense("before its dump", "ago"))
		}
		if !g.live && r.Failure == nil && r.WrittenNs < sinceNs {
			line += fmt.Sprintf("; that dump is from %s earlier, so it may have done more", span(sinceNs-r.WrittenNs))
		}
		lines = append(lines, line)
	}
	if missing != nil {
		lines = slices.Insert(lines, 0, g.ranks(missing)+" left no dump: a process that is killed or stopped writes none, and another host's may not be here")
	}
	return lines
}

// liveHeadline is for a collective or a message that waits for known ranks, and may yet finish.
func (s *stall) liveHeadline() string {
	g, wait := s.group, s.longest()
	switch who, waiter := g.ranks(s.awaited), g.rank(wait.by.Rank); {
	case wait.Name == recv:
		return fmt.Sprintf("%s has not sent what %s is waiting for in %v", who, waiter, g)
	case wait.Name == send:
		return fmt.Sprintf("%s has not received what %s is sending in %v", who, waiter, g)
	case len(s.awaited) > 1:
		return fmt.Sprintf("%s have not come to %s", who, wait.place())
	default:
		return fmt.Sprintf("%s has not come to %s", who, wait.place())
	}
}
