package trace

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// A group is the records that its ranks left.
type group struct {
	name        string
	size        int
	globalRanks []int
	// records has at least one, and is ordered by rank.
	records []*record
	// failed is the record whose failure most ranks share, or nil.
	failed   *record
	failedNs int64

	// live is set if the records have just come from a running job. Silent then has the ranks that gave none, ascending.
	live   bool
	silent []Silent
}

// record returns that rank's, or nil.
func (g *group) record(rank int) *record {
	i, ok := slices.BinarySearchFunc(g.records, rank, func(r *record, rank int) int { return r.Rank - rank })
	if !ok {
		return nil
	}
	return g.records[i]
}

func (g *group) global(rank int) int {
	if len(g.globalRanks) == 0 {
		return rank
	}
	return g.globalRanks[rank]
}

// calls returns the shares of one collective that are on record, by rank.
func (g *group) calls(seq uint64) (calls []call) {
	for _, r := range g.records {
		if o := r.collective(seq); o != nil {
			calls = append(calls, call{o, r})
		}
	}
	return calls
}

// openNumbers returns, ascending, the numbers of the collectives that are open on some rank.
func (g *group) openNumbers() []uint64 {
	found := map[uint64]bool{}
	for _, r := range g.records {
		for _, o := range r.collectives {
			if o.isOpen() {
				found[o.Seq] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(found))
}

func (g *group) writtenNs() int64 {
	return slices.MaxFunc(g.records, func(a, b *record) int { return cmp.Compare(a.WrittenNs, b.WrittenNs) }).WrittenNs
}

// A process is one rank of the job, in all its groups.
type process struct {
	// records has that of the largest group first.
	records []*record
	// finished are its operations that succeeded, in the order of their ends.
	finished []call
}

// finishedBy returns those of p.finished that had ended at that time.
func (p *process) finishedBy(ns int64) []call {
	n, _ := slices.BinarySearchFunc(p.finished, ns, func(c call, ns int64) int { return cmp.Or(cmp.Compare(c.EndedNs, ns), -1) })
	return p.finished[:n]
}

// A run is the groups of one job, from its start to its end or restart. Its times are all by one clock.
type run struct {
	// groups has the largest first.
	groups    []*group
	processes []*process
	writtenNs int64
	live      bool
}

// An address is where a rank ran. Ranks that are threads, or containers, may share one.
type address struct {
	host string
	pid  int
}

func (r *record) address() address { return address{r.Host, r.PID} }

// sortIntoRuns returns the latest run first. Dumps do not name their run: groups
// belong together if they share a process.
func sortIntoRuns(records []*record) (runs []*run) {
	groups := sortIntoGroups(records)
	at := map[address][]*record{}
	for _, g := range groups {
		for _, r := range g.records {
			at[r.address()] = append(at[r.address()], r)
		}
	}
	placed := map[*group]bool{}
	for _, first := range groups {
		if placed[first] {
			continue
		}
		placed[first] = true
		run := &run{groups: []*group{first}, writtenNs: first.writtenNs()}
		seen := map[address]bool{}
		for i := 0; i < len(run.groups); i++ {
			for _, member := range run.groups[i].records {
				if seen[member.address()] {
					continue
				}
				seen[member.address()] = true
				for _, r := range sameLife(at[member.address()], placed, member) {
					if !placed[r.group] {
						placed[r.group] = true
						run.groups = append(run.groups, r.group)
					}
				}
			}
		}
		run.prepare()
		runs = append(runs, run)
	}
	return runs
}

// sameLife returns the records from member's address that no earlier run left
// there. A container that starts again has the same name and pid, and shows in
// making the same group again.
func sameLife(records []*record, placed map[*group]bool, member *record) []*record {
	type shape struct {
		name       string
		size, rank int
	}
	// One request writes all of a process's dumps, in much less than this.
	const together = int64(time.Second)
	newer := map[shape]*record{}
	for i, r := range records { // the latest is first
		if placed[r.group] && r.WrittenNs > member.WrittenNs+together {
			continue
		}
		s := shape{r.Group, r.Size, r.Rank}
		if again := newer[s]; again != nil && r.WrittenNs < min(again.firstNs(), again.WrittenNs-together) {
			return slices.DeleteFunc(slices.Clone(records[:i]), func(o *record) bool { return o.WrittenNs < r.WrittenNs+together })
		}
		newer[s] = r
	}
	return records
}

// sortIntoGroups returns the group that was dumped last first. Of two copies
// of a rank's dump it keeps the later, or else the longer.
func sortIntoGroups(records []*record) (groups []*group) {
	type identity struct {
		id   string
		size int
	}
	slices.SortStableFunc(records, func(a, b *record) int {
		return cmp.Or(cmp.Compare(b.WrittenNs, a.WrittenNs), len(b.Operations)-len(a.Operations))
	})
	known := map[identity]*group{}
	for _, r := range records {
		id := identity{r.GroupID, r.Size}
		if known[id] == nil {
			known[id] = &group{name: r.Group, size: r.Size, globalRanks: r.GlobalRanks}
			groups = append(groups, known[id])
		}
		r.group = known[id]
		r.group.records = append(r.group.records, r)
	}
	for _, g := range groups {
		slices.SortStableFunc(g.records, func(a, b *record) int { return a.Rank - b.Rank })
		g.records = slices.CompactFunc(g.records, func(a, b *record) bool { return a.Rank == b.Rank })
	}
	return groups
}

func (run *run) prepare() {
	slices.SortStableFunc(run.groups, func(a, b *group) int {
		return cmp.Or(b.size-a.size, len(a.name)-len(b.name), cmp.Compare(a.name, b.name))
	})
	alignClocks(run.groups)
	run.findProcesses()
	for _, g := range run.groups {
		g.chooseFailure()
	}
}

func (run *run) findProcesses() {
	shared := map[address]bool{}
	for _, g := range run.groups {
		seen := map[address]bool{}
		for _, r := range g.records {
			shared[r.address()] = shared[r.address()] || seen[r.address()]
			seen[r.address()] = true
		}
	}
	type identity struct {
		address
		globalRank int // only where it is needed, as a C or Go program may not have given it
	}
	known := map[identity]*process{}
	for _, g := range run.groups {
		for _, r := range g.records {
			id := identity{address: r.address()}
			if shared[id.address] {
				id.globalRank = g.global(r.Rank)
			}
			if known[id] == nil {
				known[id] = new(process)
				run.processes = append(run.processes, known[id])
			}
			r.process = known[id]
			r.process.add(r)
		}
	}
	for _, p := range run.processes {
		p.sortFinished()
	}
}

func (p *process) sortFinished() {
	slices.SortStableFunc(p.finished, func(a, b call) int { return cmp.Compare(a.EndedNs, b.EndedNs) })
}

func (p *process) add(r *record) {
	p.records = append(p.records, r)
	for i := len(r.Operations) - 1; i >= 0; i-- {
		if o := &r.Operations[i]; o.State == Done {
			p.finished = append(p.finished, call{o, r})
		}
	}
}
