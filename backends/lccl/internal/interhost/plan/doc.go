// Package plan says, as data, what one rank does in a collective that crosses hosts.
//
// An algorithm is a function from a [Request] and a placement to a [Plan], and touches
// neither memory nor the network. So a plan can be cached, printed, and checked without
// running it, as this package's tests do. Package interhost runs plans.
//
// All plans keep these rules:
//
//   - The first stage is the agreement, which is the same for every operation, so ranks
//     that disagree still meet. No output is written before its Agreed step.
//   - A rank has nothing posted when it starts a step on its host, or ends a stage.
//   - Nothing relies on a transport to buffer a send that has no receive yet.
//   - A reduction combines each host's ranks in rank order, and then the hosts in theirs.
//
// One goroutine at a time uses a [Planner] and its plans.
package plan
