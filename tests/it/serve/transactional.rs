//! A transactional producer and a reader for the tests, over [`Client`].

use super::client::*;
use super::protocol::{Code, data::*, groups::*, transactions::*};
use super::*;

pub const NAME: &str = "payments";
/// Longer than any test runs.
pub const TIMEOUT_MS: i32 = 600_000;
/// The last version of EndTxn after which the producer has the same epoch.
const KEEPS_EPOCH: i16 = 4;

/// It numbers its own batches, in partitions 0 and 1.
pub struct Producer {
    pub client: Client,
    pub name: String,
    pub id: i64,
    pub epoch: i16,
    pub sequences: [i32; 2],
}

pub fn init_request(name: &str, transaction_timeout_ms: i32) -> InitProducerIdRequest {
    let transactional_id = Some(name.into());
    InitProducerIdRequest { transactional_id, transaction_timeout_ms, ..Default::default() }
}

impl Producer {
    pub fn start(server: &Server) -> Self {
        Self::start_as(server, NAME, TIMEOUT_MS)
    }

    pub fn start_as(server: &Server, name: &str, timeout_ms: i32) -> Self {
        let mut client = server.connect();
        let given = client.call(init_request(name, timeout_ms));
        assert_eq!(given.error_code, Code::NONE);
        let (id, epoch) = (given.producer_id, given.producer_epoch);
        Self { client, name: name.into(), id, epoch, sequences: [0; 2] }
    }

    pub fn bump_request(&self) -> InitProducerIdRequest {
        let request = init_request(&self.name, TIMEOUT_MS);
        InitProducerIdRequest { producer_id: self.id, producer_epoch: self.epoch, ..request }
    }

    pub fn add_request(&self, partitions: &[i32]) -> AddPartitionsToTxnRequest {
        AddPartitionsToTxnRequest {
            transactional_id: self.name.clone(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            topics: in_topic(partitions),
        }
    }

    pub fn add(&mut self, partitions: &[i32]) -> Vec<Code> {
        let added = self.client.call(self.add_request(partitions)).topics.remove(0).partitions;
        added.iter().map(|it| it.partition_error_code).collect()
    }

    /// Makes `batch` its next one in the partition.
    pub fn produce_request(&mut self, partition: i32, batch: Vec<u8>) -> ProduceRequest {
        let sequence = self.sequences[partition as usize];
        self.sequences[partition as usize] += i32::from_be_bytes(batch[57..61].try_into().unwrap());
        let fields =
            [&self.id.to_be_bytes()[..], &self.epoch.to_be_bytes(), &sequence.to_be_bytes()];
        let batch = patched(patched(batch, 43, &fields.concat()), 22, &[TRANSACTIONAL_FLAG]);
        let transactional_id = Some(self.name.clone());
        ProduceRequest { transactional_id, ..produce_request(partition, batch) }
    }

    pub fn produce(&mut self, partition: i32, batch: Vec<u8>) -> ProduceResult {
        let request = self.produce_request(partition, batch);
        only(self.client.call(request).topics)
    }

    /// Adds the partition to its transaction, and writes there.
    #[track_caller]
    pub fn write(&mut self, partition: i32, keys: &[&str]) {
        assert_eq!(self.add(&[partition]), [Code::NONE]);
        assert_eq!(self.produce(partition, batch(keys)).error_code, Code::NONE);
    }

    pub fn add_group_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        AddOffsetsToTxnRequest {
            transactional_id: self.name.clone(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            group_id: group.into(),
        }
    }

    pub fn add_group(&mut self, group: &str) -> Code {
        self.client.call(self.add_group_request(group)).error_code
    }

    /// For an offset in partition 0, with no member.
    pub fn offset_request(&self, group: &str, committed_offset: i64) -> TxnOffsetCommitRequest {
        TxnOffsetCommitRequest {
            transactional_id: self.name.clone(),
            group_id: group.into(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            topics: in_topic([TxnCommitPartition { committed_offset, ..Default::default() }]),
            ..Default::default()
        }
    }

    pub fn send_offset(&mut self, group: &str, offset: i64) -> Code {
        only(self.client.call_as(3, &self.offset_request(group, offset)).topics).error_code
    }

    pub fn end_request(&self, committed: bool) -> EndTxnRequest {
        EndTxnRequest {
            transactional_id: self.name.clone(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            committed,
        }
    }

    #[must_use]
    pub fn commit(&mut self) -> Code {
        self.client.call_as(KEEPS_EPOCH, &self.end_request(true)).error_code
    }

    #[must_use]
    pub fn abort(&mut self) -> Code {
        self.client.call_as(KEEPS_EPOCH, &self.end_request(false)).error_code
    }

    /// Ends its transaction as a client of KIP-890 does, and goes on in the epoch that it is given.
    #[must_use]
    pub fn end_epoch(&mut self, committed: bool) -> Code {
        let ended = self.client.call(self.end_request(committed));
        if ended.error_code == Code::NONE {
            (self.id, self.epoch) = (ended.producer_id, ended.producer_epoch);
            self.sequences = [0; 2];
        }
        ended.error_code
    }
}

pub fn committed_fetch(offset: i64) -> FetchRequest {
    FetchRequest { isolation_level: IsolationLevel::ReadCommitted, ..fetch_request(offset) }
}

/// What one `read_committed` fetch from a partition's start gives, as [`offsets`] does.
#[track_caller]
pub fn read_committed(server: &Server, partition: i32) -> (Vec<u64>, Option<u64>) {
    let mut request = committed_fetch(0);
    request.topics[0].partitions[0].partition = partition;
    offsets(&only(server.connect().call(request).topics))
}
