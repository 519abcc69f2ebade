package work

import "time"

// A Runner is the owner of an operation, which hears from its [Work] what the program does with it.
type Runner interface {
	// Help is called by a waiter before it sleeps, and may run the operation for about
	// patience. That saves handing it to another thread and back.
	Help(patience time.Duration)
	// Hurry is called by one who wants the outcome but will not Help, so that the operation does not wait for help.
	Hurry()

	// BeginWait and EndWait surround each wait for the outcome.
	BeginWait()
	EndWait()
	// Watch is called by one who may be waiting at any time from now on.
	Watch()
	// Reported is called when the program is handed an error, or is sure to be if there is one.
	Reported()

	// Place is called as a callback is added, by [Future.Forward] if forwards is set.
	Place(forwards bool) Place
}

// A Place is entered before its callback runs, and left afterwards, on the callback's goroutine.
type Place interface {
	Enter()
	Leave()
}

// noRunner stands in for the Runner of an operation that has none.
type noRunner struct{}

func (noRunner) Help(time.Duration) {}
func (noRunner) Hurry()             {}
func (noRunner) BeginWait()         {}
func (noRunner) EndWait()           {}
func (noRunner) Watch()             {}
func (noRunner) Reported()          {}
func (noRunner) Place(bool) Place   { return noRunner{} }
func (noRunner) Enter()             {}
func (noRunner) Leave()             {}
