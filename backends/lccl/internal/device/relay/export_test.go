package relay

import (
	"context"
	"math"
	"time"

	"lccl/backends/internal/gpu"
)

// TinyArea makes inputs of a few hundred bytes wrap the areas and the ring of forms.
const TinyArea = 128

// ConnectTiny is Connect with tiny areas, and with tickets that soon outgrow a stream's 32 bits.
func ConnectTiny(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	return connect(ctx, s, &tuning{area: TinyArea, minCell: 32, lastTicket: math.MaxUint32 - 5, grace: defaultTuning.grace})
}

// ConnectImpatient is Connect with next to no grace.
func ConnectImpatient(ctx context.Context, s *gpu.Setup) (gpu.Engine, error) {
	impatient := defaultTuning
	impatient.grace = time.Millisecond
	return connect(ctx, s, &impatient)
}
