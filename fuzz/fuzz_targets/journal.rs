//! A frame of the journal: its header, its data and its entries.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| lastword::fuzzing::journal_frame(input));
