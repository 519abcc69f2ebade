// Package plan says, as data, what one rank does in a collective that crosses hosts.
//
// An algorithm is a function from a [Request] and a placement to a [Plan], and touches
// neither memory nor the network. So a plan can be cached, printed, and checked without
// running it, as this package's tests do. Package interhost runs plans.
//
// A plan is a series of segments, each with steps for the four [Phase]s of a pipeline. A segment
// passes through the phases in order, and each phase takes the segments in order, those of the next
// collective after those of this one. So a rank sends far ahead of what it has received, and the
// order on each stream and each of the host's buses is the same whatever the timing, provided that
// plans keep these rules:
//
//   - The first segment is the agreement, whose pattern is the same for every operation, so ranks
//     that disagree still meet. Data are sent before it has ended, but no output is written.
//   - One phase alone sends on a stream, and one alone receives on it.
//   - Only Offer and Deliver have steps on the host. Each has a bus of its own.
//   - Nothing relies on a transport to buffer a send, or on a later segment having begun.
//   - A reduction combines each host's ranks in rank order, and then the hosts in theirs.
//
// One goroutine at a time uses a [Planner] and its plans.
package plan
