// Package rendezvous is the one protocol by which ranks that share only a store find each other.
//
// A meeting has two rounds, each a gather up a binary tree whose root publishes the result.
// In the first, each rank gives a new public key and its hello, and rank 0 adds the clique's id,
// encrypted to those keys. In the second, each gives its reply, with a MAC that covers the first
// result too. The second tree is the first one mirrored, so a rank has children in at most one,
// and on unused keys makes at most 8 calls: it takes its seat, passes or reads rank 0's size,
// reads two children, and in each round writes a report and reads the result.
//
// No key is ever deleted, and any may be left from a rank that has died. So keys belong to
// numbered attempts, and these invariants keep old ones from misleading:
//
//   - An attempt has one seat for each rank, taken by an atomic add. Only its holder writes as that rank.
//   - A rank that finds its seat taken, or a result without its key, closes the attempt and goes
//     to the next. It closes one by writing the results that are missing, for which all others wait.
//   - Nothing in the first result is believed until the second has come. That shows that every
//     rank has seen this one's new key, and so was alive after this one came.
//
// [Meet] may be called from any goroutine. Meetings that run at the same time need different prefixes.
package rendezvous
