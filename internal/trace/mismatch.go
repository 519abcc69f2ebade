package trace

import (
	"fmt"
	"slices"
)

// disagreement returns a finding for the first open collective on which the ranks' records differ.
func (g *group) disagreement() (finding, bool) {
	for _, seq := range g.openNumbers() {
		all := sides(g.calls(seq), call.terms)
		if len(all) < 2 {
			continue
		}
		usual, odd := all[0], slices.Concat(all[1:]...)
		f := finding{group: g, atNs: min(usual[0].EndedNs, odd[0].EndedNs)}
		f.headline = fmt.Sprintf("the ranks of %v called different things as collective #%d", g, seq)
		if 2*len(usual) > g.size {
			f.culprits = slices.Sorted(slices.Values(callers(odd)))
			f.headline = fmt.Sprintf("%s differed from the others at collective #%d in %v", g.ranks(f.culprits), seq, g)
		}
		for _, side := range all {
			f.details = append(f.details, fmt.Sprintf("%s called %s", g.ranks(callers(side)), side[0].terms()))
		}
		f.details = few(f.details, "different calls")
		if skipped, ahead := skips(usual[0], odd[0]), skips(odd[0], usual[0]); skipped != ahead {
			first, second := usual, all[1]
			if ahead {
				first, second = second, first
			}
			f.details = append(f.details, skipHint(first, second))
		} else if skipped && f.culprits != nil { // the two alternate, so the majority decides
			f.details = append(f.details, skipHint(usual, all[1]))
		}
		if before := usual[0].by.collective(seq - 1); before != nil {
			f.details = append(f.details, fmt.Sprintf("the collective before it was %s", call{before, usual[0].by}.terms()))
		}
		return f, true
	}
	return finding{}, false
}

// skips reports whether first's rank has, earlier, issued a call like second right after one like first.
func skips(first, second call) bool {
	r, wanted := first.by, [2]string{first.terms(), second.terms()}
	for i := 1; i < len(r.collectives); i++ {
		if wanted == [2]string{call{r.collectives[i-1], r}.terms(), call{r.collectives[i], r}.terms()} {
			return true
		}
	}
	return false
}

func skipHint(first, second []call) string {
	return fmt.Sprintf("%s may have skipped a collective: earlier, such a call came right after %s",
		second[0].by.group.ranks(callers(second)), first[0].terms())
}
