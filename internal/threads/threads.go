// Package threads lets a host process ration the threads that callbacks take. A
// callback has a thread to itself until it returns, and Go ends the process if it is refused one.
package threads

// Take is called before a callback runs, and may wait. It returns what is to be called
// afterwards. Only an init function may replace it.
var Take = func() (giveBack func()) { return func() {} }
