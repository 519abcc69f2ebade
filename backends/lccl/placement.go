package lccl

import "lccl/backends/lccl/internal/shm"

// A placement says which ranks share memory. Every rank has the same one.
type placement struct {
	// hosts has each host's ranks, ascending. Hosts are in order of their first, the leader.
	hosts [][]int
	// For each rank: its host, its number there, and its place when the hosts are laid end to end.
	host, local, place []int
	// fewest is the number of ranks on the smallest host.
	fewest int
}

// place puts the ranks that have the same label on one host, as far as it has room.
func place[Label comparable](size int, label func(rank int) Label) *placement {
	p := &placement{host: make([]int, size), local: make([]int, size), place: make([]int, size), fewest: size}
	open := map[Label]int{}
	for rank := range size {
		h, known := open[label(rank)]
		if !known || len(p.hosts[h]) == shm.MaxRanks {
			h, p.hosts = len(p.hosts), append(p.hosts, nil)
			open[label(rank)] = h
		}
		p.host[rank], p.local[rank] = h, len(p.hosts[h])
		p.hosts[h] = append(p.hosts[h], rank)
	}
	next := 0
	for _, ranks := range p.hosts {
		p.fewest = min(p.fewest, len(ranks))
		for _, rank := range ranks {
			p.place[rank] = next
			next++
		}
	}
	return p
}

// together returns the placement in which all ranks share memory, if they are few enough.
func together(size int) *placement { return place(size, func(int) bool { return true }) }

// apart returns the placement in which no ranks share memory.
func apart(size int) *placement { return place(size, func(rank int) int { return rank }) }

func (p *placement) size() int { return len(p.host) }

// neighbors returns the ranks of rank's host.
func (p *placement) neighbors(rank int) []int { return p.hosts[p.host[rank]] }

// proxy returns the rank of a host that deals with owner's share of the data:
// owner itself at home. Each of a host's ranks is the proxy of equally many, and
// between hosts of one size, ranks deal only with those of their own number.
func (p *placement) proxy(host, owner int) int {
	ranks := p.hosts[host]
	n := len(ranks)
	return ranks[((p.place[owner]-p.place[ranks[0]])%n+n)%n]
}

// watchAll is the most ranks on other hosts for which a rank watches them all. Each costs both ends a descriptor.
const watchAll = 16

// watchLists says whom rank watches over TCP: of each list, the first rank that has not left.
//
// In a small clique that is every rank of another host, so even a lone survivor has proof of each death.
// In a large one, the lists cut the ring of ranks at distances of 1, 2, 4 and so on. News then reaches
// all in few steps, and whoever has left, each rank watches the next that has not.
func (p *placement) watchLists(rank int) (lists [][]int) {
	size := p.size()
	for distance := 1; distance < size; distance++ {
		switch peer := (rank + distance) % size; {
		case size-p.fewest <= watchAll:
			if p.host[peer] != p.host[rank] {
				lists = append(lists, []int{peer})
			}
		case distance == floorPowerOfTwo(distance):
			lists = append(lists, []int{peer})
		default:
			lists[len(lists)-1] = append(lists[len(lists)-1], peer)
		}
	}
	return lists
}
