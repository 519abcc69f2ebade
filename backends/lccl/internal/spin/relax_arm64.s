#include "textflag.h"

// YIELD is a no-op on most cores; ISB really pauses.
TEXT ·Relax(SB), NOSPLIT, $0-0
	ISB $15
	RET
