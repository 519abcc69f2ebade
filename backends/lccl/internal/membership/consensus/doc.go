// Package consensus lets the ranks that are left of a failed clique agree on a new one.
//
// The lowest rank that has come leads. It calls the others, proposes those that
// answer as the members, and, when every one of them has built its share of the new
// clique, gives the verdict. If anything goes wrong before that, all start again.
//
// A leader may die, or merely seem to, half way through announcing a verdict. Only one
// new clique may go on all the same:
//
//   - A rank that has built its share is prepared, and stays so until it gets a
//     verdict or another proposal. It tells each new leader.
//   - If all the members that answer are prepared, there may have been a verdict,
//     and the new leader gives that one. Otherwise it proposes afresh.
//   - A proposal needs a majority of the ranks that are not known to be gone, so
//     the two sides of a broken network cannot both have one.
//   - Only proof makes a rank gone: that it has ended, and had built no share of a
//     clique without the rank that has the proof. So a rank that was left out cannot
//     take the others for gone once they have ended. Those that come pool their proofs.
//   - A rank that has the verdict repeats it to all who call, and the clique keeps a
//     mark that there is one. So most latecomers are told that they were left out.
//   - Two leaders in a row that only seem to die can leave a rank with a verdict
//     that the others have dropped. They mark that clique too, so it is a dead end.
package consensus
