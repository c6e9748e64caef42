#include "memory.h"

#include "program.h"

Origins::Origins(const char* lines) {
  for (const char* end; (end = strchr(lines, '\n')); lines = end + 1) texts_.emplace_back(lines, end);
}

std::string Origins::lines() const {
  std::string joined;
  for (const std::string& one : texts_) joined.append(one).push_back('\n');
  return joined;
}

u8 Origins::add(const std::string& description) {
  for (size_t tag = 0; tag < texts_.size(); ++tag)
    if (texts_[tag] == description) return tag;
  if (texts_.size() == 256) return kNeverWritten;
  texts_.push_back(description);
  return texts_.size() - 1;
}

u8 Origins::after_read(const u8* tags, size_t count, const Memory& memory, const Op& op) {
  u8 tag = 0;
  for (size_t index = 0; index < count; ++index) tag = std::max(tag, tags[index]);
  if (tag != kNeverWritten) return tag;
  if (last_read_.memory != memory.name || last_read_.op != &op)
    last_read_ = {memory.name, &op, add(text("%s that nothing wrote, read at %s", memory.name, op.place.c_str()))};
  return last_read_.tag;
}

Memory::Memory(const char* title, u64 bytes) : name(title), size(bytes), storage_(new u8[2 * bytes]) {
  data = static_cast<u8*>(memset(storage_.get(), kGarbage, size));
  tags = static_cast<u8*>(memset(data + size, kNeverWritten, size));
}

Memory::Memory(const char* title, u8* start, u8* poison, u64 bytes, bool read_only)
    : name(title), data(start), tags(poison), size(bytes), is_read_only(read_only), is_global_(true) {}

Cell Memory::poisoned_cell(u64 offset, int bytes, Origins& origins, const Op& op) const {
  Cell cell{load_bytes(data + offset, bytes), 0, origins.after_read(tags + offset, bytes, *this, op)};
  for (int byte = 0; byte < bytes; ++byte) cell.poison |= u64(tags[offset + byte] ? 0xFF : 0) << 8 * byte;
  return cell;
}

u64 Memory::tags_of(const Cell& cell) {
  u64 found = 0;
  for (int shift = 0; shift < 64; shift += 8) found |= u64(cell.poison >> shift & 0xFF ? cell.origin : 0) << shift;
  return found;
}

void Memory::admit(u64 offset, u64 bytes, u8 origin, const Origins& origins) {
  if (is_read_only) fail("out-of-bounds", "a write to %s, which is read-only", name);
  if (origin && !tags) fail("poison", "an undefined value reaches %s. It comes from %s", name, origins[origin]);
  if (!is_written_) is_written_ = std::make_unique<Zeroed<bool>>(size / kSectorBytes + 1);
  for (u64 sector = offset / kSectorBytes; sector * kSectorBytes < offset + bytes; ++sector) {
    sectors_written_ += !(*is_written_)[sector];
    (*is_written_)[sector] = true;
  }
}

Memory& GlobalMemory::find(u64 address, u64 size, const char* what) {
  for (Memory& buffer : buffers)
    if (buffer.holds(address, size)) return buffer;
  std::string where = " that the simulator was given (pass a tensor or array, or use Library.buffers)";
  u64 least = ~u64(0);
  for (const Memory& buffer : buffers) {
    const i64 offset = address - buffer.address();
    const u64 distance = offset < 0 ? -u64(offset) : u64(offset) < buffer.size ? 0 : offset - buffer.size + 1;
    if (distance < least && distance < std::max<u64>(buffer.size, 1 << 16)) {
      least = distance;
      where = text(", but at offset %ld of %s, which has %lu bytes", offset, buffer.name, buffer.size);
    }
  }
  fail("out-of-bounds", "%s of %lu bytes at 0x%lx is in no buffer%s", what, size, address, where.c_str());
}

u64 GlobalMemory::bytes_written() const {
  u64 total = 0;
  for (const Memory& buffer : buffers) total += buffer.bytes_written();
  return total;
}
