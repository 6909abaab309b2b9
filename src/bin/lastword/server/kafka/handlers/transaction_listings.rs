//! ListTransactions, DescribeTransactions and DescribeProducers.

use std::collections::HashSet;

use lastword::TransactionOutcome::{Aborted, Committed};
use lastword::{QueueProducer, TransactionState};

use super::repeated_items::{distinct, distinct_partitions};
use super::{RequestContext, transactions::logged};
use crate::model::Operation;
use crate::server::kafka::{pattern::Pattern, protocol::*};
use crate::server::{
    log,
    service::{ProducerInfo, Transactions},
};

/// All of Kafka's states. The last two never show, and on a single node neither do the two before.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "CompleteCommit",
    "CompleteAbort",
    "PrepareCommit",
    "PrepareAbort",
    "PrepareEpochFence",
    "Dead",
];

fn state_name(producer: &ProducerInfo) -> &'static str {
    match producer.state {
        TransactionState::Empty => "Empty",
        TransactionState::Open => "Ongoing",
        TransactionState::Ended(Committed) if producer.is_ending => "PrepareCommit",
        TransactionState::Ended(Aborted) if producer.is_ending => "PrepareAbort",
        TransactionState::Ended(Committed) => "CompleteCommit",
        TransactionState::Ended(Aborted) => "CompleteAbort",
    }
}

pub fn list(cx: &RequestContext, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let refused = |error_code| ListTransactionsResponse { error_code, ..Default::default() };
    filtered(&cx.broker.service.transactions, request).unwrap_or_else(refused)
}

fn filtered(
    transactions: &Transactions,
    request: ListTransactionsRequest,
) -> Result<ListTransactionsResponse, Code> {
    let all = transactions.list().inspect_err(|error| log::error(error))?;
    let affordable = |it: Pattern| it.check_cost(all.iter().map(|it| &*it.name)).map(|()| it);
    let pattern = request.transactional_id_pattern.filter(|it| !it.is_empty()).map(|text| {
        Pattern::new(text.clone())
            .and_then(affordable)
            .map_err(|it| it.logged("list the transactions like", &text).code)
    });
    let pattern = pattern.transpose()?;
    let mut matcher = pattern.as_ref().map(Pattern::matcher);
    let takes_any_state = request.state_filters.is_empty();
    let (states, unknown_state_filters): (Vec<_>, _) =
        distinct(request.state_filters, String::clone)
            .into_iter()
            .partition(|name| STATES.contains(&name.as_str()));
    let ids: HashSet<_> = request.producer_id_filters.into_iter().collect();
    let min_age = u128::try_from(request.duration_filter).ok();
    let is_wanted = |it: &ProducerInfo| {
        (takes_any_state || states.iter().any(|name| name == state_name(it)))
            && (ids.is_empty() || ids.contains(&(it.producer.id as i64)))
            && min_age.is_none_or(|min| transactions.age(it).is_some_and(|it| it.as_millis() > min))
            && matcher.as_mut().is_none_or(|matches| matches(&it.name))
    };
    let listed = all.into_iter().filter(is_wanted).map(|it| ListedTransaction {
        producer_id: it.producer.id as i64,
        transaction_state: state_name(&it).into(),
        transactional_id: it.name,
    });
    let transaction_states = listed.collect();
    Ok(ListTransactionsResponse { unknown_state_filters, transaction_states, ..Default::default() })
}

pub fn describe(
    cx: &RequestContext,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let describe = |transactional_id: String| {
        let found = cx.broker.service.transactions.describe(&transactional_id);
        let error_code = match logged(&transactional_id, found) {
            Ok(Some(producer)) => return described(producer),
            Ok(None) => Code::TRANSACTIONAL_ID_NOT_FOUND,
            Err(code) => code,
        };
        DescribedTransaction { error_code, transactional_id, ..Default::default() }
    };
    let all = distinct(request.transactional_ids, String::clone).into_iter().map(describe);
    DescribeTransactionsResponse { transaction_states: all.collect(), ..Default::default() }
}

fn described(it: ProducerInfo) -> DescribedTransaction {
    let topics = it.queues.chunk_by(|(a, _), (b, _)| a == b).map(|queues| ByTopic {
        name: queues[0].0.clone(),
        partitions: queues.iter().filter_map(|(_, number)| i32::try_from(*number).ok()).collect(),
    });
    DescribedTransaction {
        error_code: Code::NONE,
        topics: topics.collect(),
        transaction_state: state_name(&it).into(),
        transactional_id: it.name,
        transaction_timeout_ms: it.timeout.as_millis().try_into().unwrap_or(i32::MAX),
        transaction_start_time_ms: it.began.unwrap_or(-1),
        producer_id: it.producer.id as i64,
        producer_epoch: it.producer.epoch as i16,
    }
}

pub fn describe_producers(
    cx: &RequestContext,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let topics = map_partitions(distinct_partitions(request.topics), |topic, partition_index| {
        let found = cx
            .broker
            .queue(Operation::Read, topic, partition_index)
            .and_then(|it| Ok(it.led(None)?.producers()?));
        let (active_producers, error_code, error_message) = match found {
            Ok(all) => (all.iter().map(active).collect(), Code::NONE, None),
            Err(error) => (Vec::new(), error.code, Some(error.message)),
        };
        PartitionProducers { partition_index, error_code, error_message, active_producers }
    });
    DescribeProducersResponse { topics, ..Default::default() }
}

fn active(it: &QueueProducer) -> ActiveProducer {
    ActiveProducer {
        producer_id: it.producer.id as i64,
        producer_epoch: it.producer.epoch.into(),
        last_sequence: it.last_sequence as i32,
        last_timestamp: it.last_append,
        coordinator_epoch: -1,
        current_txn_start_offset: it.transaction_start.map_or(-1, |offset| offset as i64),
    }
}
