// Plans are read and checked, and no operation runs. Whatever is accepted has the fields that its signature promises.
#include "harness.h"

static void check_promise(const struct record *record, const char *signature) {
    size_t fixed = strcspn(signature, "*"), group = signature[fixed] ? strlen(signature) - fixed - 1 : 0;
    size_t count = record->count - 1;
    assert(group ? count >= fixed && (count - fixed) % group == 0 : count == fixed);
    for (size_t index = 0; index < count; index++) {
        const struct field *field = &record->fields[index + 1];
        char type = signature[index < fixed ? index : fixed + 1 + (index - fixed) % group];
        assert(!field->text[field->size]);
        if (type != 'b') assert(strlen(field->text) == field->size);
        if (type == 'n') assert(field->size && strspn(field->text, "0123456789") == field->size);
        if (type == 'd' || (type == 'o' && field->size)) assert(!strcmp(field->text, "known") && field->number >= 0);
    }
}

static void check_round_trip(const struct record *record) {
    BUFFER(written);
    RECORD(again);
    for (size_t index = 0; index < record->count; index++)
        add_field(&written, record->fields[index].text, record->fields[index].size);
    end_record(&written);
    struct reader reader = reader_of(&written);
    assert(!read_record(&reader, &again) && reader.at == reader.end && again.count == record->count);
    for (size_t index = 0; index < again.count; index++) {
        struct field *one = &record->fields[index], *other = &again.fields[index];
        assert(one->size == other->size && !memcmp(one->text, other->text, one->size));
    }
}

TARGET {
    RECORD(record);
    OWNED char *copy = exact_copy(data, size);
    if (named("known") < 0) set_name("known", open("/dev/null", O_RDONLY));
    plan = (struct reader){copy, copy + size};
    for (const struct operation *operation; plan.at < plan.end && (operation = next_operation(&record));) {
        assert(plan.at <= plan.end);
        check_round_trip(&record);
        if (!check_record(&record, 1, operation->signature)) check_promise(&record, operation->signature);
    }
    return 0;
}
