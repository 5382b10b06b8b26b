// What the core's fuzz targets share. A target may include a source file, to reach what is static there.
#pragma once

#include "core.h"

#include <assert.h>

#define TARGET int LLVMFuzzerTestOneInput(const char *data, size_t size)

// Exactly as large as it must be, so that the sanitizer sees a read past its end.
char *exact_copy(const char *data, size_t size);
char *as_text(const char *data, size_t size);
int file_holding(const char *data, size_t size);
// The first byte of an input says in what pieces the rest arrives. False when there is no more.
bool next_piece(const char *data, size_t size, struct reader *piece);
// Sends the input to a mux that has two streams of its own open, and checks what those are given.
void check_mux(const char *data, size_t size, uint32_t first, int (*hear)(int, uint32_t, struct reader));
