// Assertions for the C API's tests.

#pragma once

#include <ofi_mtl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                                   \
    do {                                                                                                   \
        if (!(condition)) {                                                                                \
            fprintf(stderr, "%s:%d: failed: %s\n  last error: %s\n", __FILE__, __LINE__, #condition,       \
                    ofi_mtl_last_error());                                                                 \
            exit(EXIT_FAILURE);                                                                            \
        }                                                                                                  \
    } while (0)

#define OK(call) CHECK((call) == OFI_MTL_OK)

// The call fails with that code, and its message has those words.
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ofi_mtl_last_error(), words))
#define INVALID(call, words) FAILS(call, OFI_MTL_ERR_INVALID, words)
