// The one format of plans and requests. A record is any number of fields and a newline. A field is its length in
// decimal, a colon, that many bytes and a NUL. Fields are used where they lie, so a record lasts as long as its bytes.
#include "core.h"

#define MOST_FIELDS (1 << 20)

struct reader reader_of(const struct buffer *buffer) {
    return (struct reader){front(buffer), front(buffer) + length(buffer)};
}

static int read_field(struct reader *reader, struct field *field) {
    size_t size = 0, digits = 0;
    for (; reader->at < reader->end && *reader->at >= '0' && *reader->at <= '9' && digits < 9; digits++)
        size = 10 * size + (*reader->at++ - '0');
    if (!digits || (size_t)(reader->end - reader->at) < size + 2 || *reader->at != ':' || reader->at[size + 1])
        return refuse(EBADMSG);
    *field = (struct field){reader->at + 1, size, 0};
    reader->at += size + 2;
    return 0;
}

int read_record(struct reader *reader, struct record *record) {
    struct field field;
    size_t count = 0;
    for (struct reader ahead = *reader; ahead.at == ahead.end || *ahead.at != '\n'; count++)
        if (count == MOST_FIELDS || read_field(&ahead, &field) < 0) return refuse(EBADMSG);
    record->fields = resized(record->fields, count, sizeof field);
    for (record->count = 0; record->count < count;) read_field(reader, &record->fields[record->count++]);
    reader->at++;
    return 0;
}

static int check_field(struct field *field, char type) {
    if (type == 'b') return 0;
    if (strlen(field->text) != field->size) return refuse(EBADMSG);
    if (type == 'n') {
        char *end;
        errno = 0;
        field->number = strtoull(field->text, &end, 10); // Those past 2^63, as an inode's may be, wrap round.
        if (errno || *end || *field->text < '0' || *field->text > '9') return refuse(EBADMSG);
    } else if (type == 'd' || type == 'o') {
        field->number = named(field->text);
        if (field->number < 0 && (type == 'd' || field->size)) return refuse(EBADF);
    }
    return 0;
}

// A signature has a letter for each field: b for bytes, s for a string, n for a number, d for the name of a
// descriptor, and o for such a name or none. The letters after a star repeat as a group, any number of times.
int check_record(struct record *record, size_t first, const char *signature) {
    const char *type = signature, *star = strchr(signature, '*');
    for (size_t index = first; index < record->count; index++) {
        if (star && (type == star || !*type)) type = star + 1;
        if (!*type) return refuse(EBADMSG);
        TRY(check_field(&record->fields[index], *type++));
    }
    return record->count >= first && (!*type || type == star) ? 0 : refuse(EBADMSG);
}

void free_record(struct record *record) {
    free_pointer(&record->fields);
    *record = (struct record){0};
}

// From the second place on, in the form that execve takes. The first is free, and so is one more at the end.
char **strings_of(const struct record *record) {
    char **strings = zeroed((record->count + 3) * sizeof *strings);
    for (size_t index = 0; index < record->count; index++) strings[index + 1] = record->fields[index].text;
    return strings;
}

void add_field(struct buffer *buffer, const void *data, size_t size) {
    char head[24];
    append(buffer, head, snprintf(head, sizeof head, "%zu:", size));
    append(buffer, data, size);
    append(buffer, "", 1);
}

void add_text(struct buffer *buffer, const char *text) { add_field(buffer, text, strlen(text)); }

void add_number(struct buffer *buffer, int64_t number) {
    char text[24];
    add_field(buffer, text, snprintf(text, sizeof text, "%lld", (long long)number));
}

void end_record(struct buffer *buffer) { append(buffer, "\n", 1); }
