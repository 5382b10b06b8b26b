// An image's /etc/passwd or /etc/group. Whatever that holds, a name is one bounded field of a listing.
#include "harness.h"

TARGET {
    OWNED char *table = as_text(data, size);
    for (unsigned *id = (unsigned[]){0, 1000, UINT_MAX}, left = 3; left; id++, left--) {
        BUFFER(entry);
        add_account_name(&entry, table, *id);
        assert(length(&entry) == strlen(front(&entry)) + 1 && length(&entry) <= 257);
        assert(!strpbrk(front(&entry), ":\n"));
    }
    return 0;
}
