package status

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"lccl/internal/trace"
)

// label is for a value that is printable, and so has no newline to escape.
func label(name string, value any) string {
	return name + `="` + labelEscapes.Replace(fmt.Sprint(value)) + `"`
}

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// Prometheus returns the counters in that scraper's text format.
func (r *Report) Prometheus() string {
	// The format wants each family's samples together, so each collects its own lines.
	var families [][]string
	family := func(name, kind, help string) (add func(labels string, value any)) {
		i := len(families)
		families = append(families, []string{fmt.Sprintf("# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)})
		return func(labels string, value any) {
			families[i] = append(families[i], fmt.Sprintf("%s{%s} %v\n", name, labels, value))
		}
	}
	up := family("lccl_rank_up", "gauge", "1 if the rank has answered, and its group has not failed.")
	operations := family("lccl_operations_total", "counter", "Operations that have succeeded.")
	operationBytes := family("lccl_operation_bytes_total", "counter", "Their inputs or outputs on this rank, whichever is larger.")
	waited := family("lccl_waiting_seconds_total", "counter", "Time in which some operation was under way.")
	sent := family("lccl_link_sent_bytes_total", "counter", "Bytes sent to a rank on another host.")
	received := family("lccl_link_received_bytes_total", "counter", "Bytes received from it.")
	roundTrip := family("lccl_link_round_trip_seconds", "gauge", "The round trip to it.")
	reconnections := family("lccl_link_reconnections_total", "counter", "Connections to it that were made again.")

	addRank := func(g Group, rank Rank) {
		labels := label("group_id", g.ID) + "," + label("group", g.Name) + "," + label("rank", rank.Rank)
		if rank.State == waiting || rank.State == running {
			up(labels, 1)
		} else {
			up(labels, 0)
		}
		if rank.Counters == nil {
			return
		}
		labels += "," + label("host", rank.Host)
		for _, name := range slices.Sorted(maps.Keys(rank.Operations)) {
			labels := labels + "," + label("operation", trace.Printable(name, trace.MaxName))
			operations(labels, rank.Operations[name].Count)
			operationBytes(labels, rank.Operations[name].Bytes)
		}
		waited(labels, rank.Waiting.Seconds())
		for _, l := range rank.Links {
			labels := labels + "," + label("peer", l.Peer)
			sent(labels, l.Sent)
			received(labels, l.Received)
			roundTrip(labels, l.RoundTrip.Seconds())
			reconnections(labels, l.Reconnections)
		}
	}
	for _, job := range r.Jobs {
		for _, g := range job.Groups {
			for _, rank := range g.Ranks {
				addRank(g, rank)
			}
		}
	}
	return strings.Join(slices.Concat(families...), "")
}
