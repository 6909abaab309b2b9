//! Every other decoder of a stored file: a segment's header, the offset index, a run of the key
//! index, the marks, the timeline, and the manifests of a queue, a topic, a store and its
//! journal. Also the records of groups and of transactions, a group's export, and a leader's
//! shipments and lineage.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| lastword::fuzzing::file(input));
