#include "textflag.h"

TEXT ·Claim(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	ADDQ AX, CX
	JMP  test

line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which Go's assembler lacks
	ADDQ $64, AX

test:
	CMPQ AX, CX
	JB   line
	RET

TEXT ·Fetch(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	ADDQ AX, CX
	JMP  test

line:
	PREFETCHT0 (AX)
	ADDQ       $64, AX

test:
	CMPQ AX, CX
	JB   line
	RET

#define BLOCK(at) \
	VMOVDQU  (at)(SI), Y0    \
	VMOVDQU  (at+32)(SI), Y1 \
	VMOVDQU  (at+64)(SI), Y2 \
	VMOVDQU  (at+96)(SI), Y3 \
	VMOVNTDQ Y0, (at)(DI)    \
	VMOVNTDQ Y1, (at+32)(DI) \
	VMOVNTDQ Y2, (at+64)(DI) \
	VMOVNTDQ Y3, (at+96)(DI)

TEXT ·streamPages(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

pages:
	MOVQ $32, DX

blocks:
	BLOCK(0)
	BLOCK(4096)
	BLOCK(8192)
	BLOCK(12288)
	ADDQ $128, SI
	ADDQ $128, DI
	DECQ DX
	JNZ  blocks

	ADDQ $12288, SI
	ADDQ $12288, DI
	SUBQ $16384, CX
	JNZ  pages
	VZEROUPPER
	RET

TEXT ·streamBlocks(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

block:
	BLOCK(0)
	ADDQ $128, SI
	ADDQ $128, DI
	SUBQ $128, CX
	JNZ  block

	// Such stores are not otherwise ordered before a later flag's.
	SFENCE
	VZEROUPPER
	RET

// TAKE moves a block by store, and writes a word of each of its lines back.
#define TAKE(store) \
	VMOVDQU (SI), Y0    \
	VMOVDQU 32(SI), Y1  \
	VMOVDQU 64(SI), Y2  \
	VMOVDQU 96(SI), Y3  \
	VMOVD   X0, (SI)    \
	VMOVD   X2, 64(SI)  \
	store   Y0, (DI)    \
	store   Y1, 32(DI)  \
	store   Y2, 64(DI)  \
	store   Y3, 96(DI)  \
	ADDQ    $128, SI    \
	ADDQ    $128, DI    \
	SUBQ    $128, CX

TEXT ·takeBlocks(SB), NOSPLIT, $0-25
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	CMPB stream+24(FP), $0
	JNE  streamed

cached:
	TAKE(VMOVDQU)
	JNZ cached
	VZEROUPPER
	RET

streamed:
	TAKE(VMOVNTDQ)
	JNZ streamed
	SFENCE
	VZEROUPPER
	RET

// SWAP moves a line from the cell by store, and another into it. It asks for the lines 2 KiB ahead,
// since the processor does not look beyond a page. The bytes are PREFETCHW 2048(AX).
#define SWAP(at, store) \
	BYTE $0x0f; BYTE $0x0d; BYTE $0x88; LONG $(2048+at) \
	PREFETCHT0 (2048+at)(SI)   \
	VMOVDQU    (at)(AX), Y0    \
	VMOVDQU    (at+32)(AX), Y1 \
	VMOVDQU    (at)(SI), Y2    \
	VMOVDQU    (at+32)(SI), Y3 \
	store      Y0, (at)(DI)    \
	store      Y1, (at+32)(DI) \
	VMOVDQU    Y2, (at)(AX)    \
	VMOVDQU    Y3, (at+32)(AX)

#define NEXT_BLOCK \
	ADDQ $128, AX \
	ADDQ $128, SI \
	ADDQ $128, DI \
	SUBQ $128, CX

TEXT ·swapBlocks(SB), NOSPLIT, $0-33
	MOVQ dst+0(FP), DI
	MOVQ cell+8(FP), AX
	MOVQ src+16(FP), SI
	MOVQ n+24(FP), CX
	CMPB stream+32(FP), $0
	JNE  streamed

cached:
	PREFETCHT0 2048(DI)
	PREFETCHT0 2112(DI)
	SWAP(0, VMOVDQU)
	SWAP(64, VMOVDQU)
	NEXT_BLOCK
	JNZ cached
	VZEROUPPER
	RET

streamed:
	SWAP(0, VMOVNTDQ)
	SWAP(64, VMOVNTDQ)
	NEXT_BLOCK
	JNZ streamed
	SFENCE
	VZEROUPPER
	RET

TEXT ·weaveLines(SB), NOSPLIT, $0-40
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ a+16(FP), AX
	MOVQ b+24(FP), BX
	MOVQ n+32(FP), CX

line:
	BYTE     $0x0f; BYTE $0x0d; BYTE $0x88; LONG $1024 // PREFETCHW 1024(AX)
	BYTE     $0x0f; BYTE $0x0d; BYTE $0x8b; LONG $1024 // PREFETCHW 1024(BX)
	VMOVDQU  (SI), Y0
	VMOVDQU  32(SI), Y1
	VMOVNTDQ Y0, (DI)
	VMOVNTDQ Y1, 32(DI)
	ADDQ     $64, AX
	ADDQ     $64, BX
	ADDQ     $64, SI
	ADDQ     $64, DI
	SUBQ     $64, CX
	JNZ      line
	VZEROUPPER
	RET

TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET

TEXT ·vendor(SB), NOSPLIT, $0-4
	XORL AX, AX
	CPUID
	MOVL BX, ret+0(FP)
	RET

// SWAP_AND_COPY is SWAP into the cache, and moves a line from R9 to R8. The bytes are PREFETCHW 1024(AX).
#define SWAP_AND_COPY(at) \
	BYTE $0x0f; BYTE $0x0d; BYTE $0x88; LONG $(1024+at) \
	VMOVDQU (at)(AX), Y0    \
	VMOVDQU (at+32)(AX), Y1 \
	VMOVDQU (at)(SI), Y2    \
	VMOVDQU (at+32)(SI), Y3 \
	VMOVDQU (at)(R9), Y4    \
	VMOVDQU (at+32)(R9), Y5 \
	VMOVDQU Y0, (at)(DI)    \
	VMOVDQU Y1, (at+32)(DI) \
	VMOVDQU Y2, (at)(AX)    \
	VMOVDQU Y3, (at+32)(AX) \
	VMOVDQU Y4, (at)(R8)    \
	VMOVDQU Y5, (at+32)(R8)

TEXT ·swapAndCopyBlocks(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ cell+8(FP), AX
	MOVQ src+16(FP), SI
	MOVQ to+24(FP), R8
	MOVQ from+32(FP), R9
	MOVQ n+40(FP), CX

block:
	SWAP_AND_COPY(0)
	SWAP_AND_COPY(64)
	ADDQ $128, R8
	ADDQ $128, R9
	NEXT_BLOCK
	JNZ block
	VZEROUPPER
	RET
